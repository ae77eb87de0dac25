"""Which rank this is, which shard it does next, and starting ranks on Slurm or on this machine."""

# What srun.py tells its tasks: a name for their step, and that they are only to conclude the step of that name.
STEP_VARIABLE, CONCLUDE_VARIABLE = "SHARDENCODE_STEP", "SHARDENCODE_CONCLUDE"
