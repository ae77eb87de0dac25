"""The models that we write ourselves. Each is described once, in terms of the operations in `plain` and `fused`."""
