#!/bin/bash
# Serves one deployment on all the nodes of a Slurm job. Arguments after the config go to `mstar serve`.
#
#   export MSTAR_API_KEY=...
#   sbatch --nodes=2 --gpus-per-node=2 examples/serve.sbatch cosmos3_super_tp2_sp2
#
#SBATCH --job-name=mstar
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
# Drain two minutes before the time limit.
#SBATCH --signal=TERM@120
# mstar decides whether it can go on without a node. This keeps the job, and srun's own --no-kill the step.
#SBATCH --no-kill
set -euo pipefail

config=${1:?name a deployment file, or a bundled one}
shift
: "${MSTAR_API_KEY:?export it before sbatch, since the whole cluster can reach this server}"

# srun passes it to every node in the environment, where ps does not show it.
MSTAR_CLUSTER_TOKEN=$(head -c 32 /dev/urandom | base64)
export MSTAR_CLUSTER_TOKEN

# The default store goes by the host's name, and the next allocation may begin on another node.
# Servers that run at the same time each need a --job-name of their own.
export MSTAR_RESULTS_FOLDER=${MSTAR_RESULTS_FOLDER:-${XDG_STATE_HOME:-$HOME/.local/state}/mstar/slurm-$SLURM_JOB_NAME}

srun --kill-on-bad-exit=1 mstar check "$config" --slurm
echo "the API will be on $SLURMD_NODENAME"
srun --no-kill --kill-on-bad-exit=0 --wait=0 mstar serve "$config" --slurm --host 0.0.0.0 "$@"
