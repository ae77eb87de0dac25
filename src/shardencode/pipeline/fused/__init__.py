"""Whether a rank may use the fused kernels: a self-check before its first shard, and spot checks in every shard."""
