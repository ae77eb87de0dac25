"""Which rank this is, which shards are its own, and starting ranks on Slurm or on this machine."""
