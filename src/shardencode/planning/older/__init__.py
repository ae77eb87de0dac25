"""All that planning knows of formats 1 and 2. `output/migration.py` has what it takes to open them."""
