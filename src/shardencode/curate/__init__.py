"""Finding the duplicates in an output, by a stored vector."""
