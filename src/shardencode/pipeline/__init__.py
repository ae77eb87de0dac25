"""One rank: read, prepare, batch, encode and upload, all at once, through bounded queues."""
