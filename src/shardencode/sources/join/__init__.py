"""`input.join`: tables whose columns become fields of the samples."""
