"""What is done to a sample, in order: reading, preparing, batching, encoding, and the uploader's rows."""
