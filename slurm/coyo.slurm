#!/bin/bash
# sbatch [SBATCH OPTIONS] slurm/coyo.slurm [OPTIONS OF `shardencode run`]
#SBATCH --job-name=shardencode-coyo
#SBATCH --nodes=8 --ntasks-per-node=8 --gpus-per-task=1 --cpus-per-task=12
#SBATCH --requeue --signal=B:USR1@60 --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, so ask Slurm where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\/coyo\.slurm\).*/\1/p' | sed -n 1p)
exec bash "$(dirname "${original:-slurm/.}")/job.slurm" coyo "$@"
