"""Images, tars and arrays as bytes."""
