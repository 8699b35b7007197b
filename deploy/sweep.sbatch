#!/bin/bash
# An array job over three learning rates and two seeds, each in a workdir of its own under runs/.
#
#   sbatch deploy/sweep.sbatch asr.train --train_manifest=M
#
#SBATCH --job-name=keel-sweep
#SBATCH --array=0-5
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

rates=(3e-4 1e-3 3e-3)
rate=${rates[SLURM_ARRAY_TASK_ID % ${#rates[@]}]}
seed=$((SLURM_ARRAY_TASK_ID / ${#rates[@]}))

exec bash deploy/train.sbatch "$@" --learning_rate="$rate" --seed="$seed" \
  --workdir="${RUNS:-runs}/sweep-$SLURM_ARRAY_JOB_ID/rate-$rate-seed-$seed"
