#!/bin/bash
# Trains under SLURM, and goes back in the queue whenever time runs out or the job is preempted.
#
#   sbatch deploy/train.sbatch asr.train --config=configs/ds2.py:large --train_manifest=M --workdir=runs/mine
#
# Submit it from the checkout. Options given to sbatch replace those below. One task a node uses all of
# that node's GPUs; --ntasks-per-node=4 with --gres=gpu:4 gives each task one. Avoid --gpus-per-task,
# which hides a node's other GPUs from NCCL.
#
#SBATCH --job-name=keel
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# From SLURM 22.05, srun may not inherit --cpus-per-task, and a task with one core has no loader workers.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# --signal reaches the tasks two minutes before the end. They save one step and exit with status 75.
srun "${PYTHON:-.venv/bin/python}" -m "$@"
status=$?

if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
