"""Looking at an output: status, verify, adopt, export and the report; and the price of a job before it runs."""
