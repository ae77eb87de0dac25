"""Reading an output in order to train on it."""
