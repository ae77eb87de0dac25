#!/bin/bash
# sbatch [SBATCH OPTIONS] slurm/job.slurm JOB [OPTIONS OF `shardencode run`]
#SBATCH --job-name=shardencode
#SBATCH --nodes=1 --ntasks-per-node=8 --gpus-per-task=1 --cpus-per-task=12
#SBATCH --requeue --signal=B:USR1@60 --open-mode=append
set -euo pipefail

# sbatch runs a copy of the script, so ask Slurm where the original is. A job array has a line for each element.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\/slurm\/[^/ ]*\.slurm\).*/\1/p' | sed -n 1p)
checkout=$(dirname "${original:-slurm/.}")/..

for python in python3 python "$checkout/.venv/bin/python"; do
  if "$python" -P -c 'import shardencode.launch' 2>/dev/null; then
    # This is srun, with one failed rank leaving the others alone, and a requeue before the time limit.
    exec "$python" -P -m shardencode.cluster.srun "$python" -P -m shardencode run "$@" --slurm
  fi
done
echo "error: shardencode is neither in the environment that submitted this job nor in $checkout/.venv." >&2
echo "Run 'make install' in the checkout, or activate your environment before sbatch." >&2
exit 2
