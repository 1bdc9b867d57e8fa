#!/bin/bash
# A run through stored tiles on every GPU of one node. It stops before the time limit and requeues itself.
# Activate the environment that has concap, then give the arguments of `concap run`:
#
#   sbatch --partition=gpu pipelines/tiles-cuda.sbatch --model net.py:build --weights net.pt --data x.npy --out run.zarr
#
# Options before the script's name override those below, and so do SBATCH_* variables.
# `concap submit` writes such a script for you, and also
# checks the inputs before they wait in the queue.
#SBATCH --job-name=concap-tiles
#SBATCH --output=concap-%j.log
#SBATCH --open-mode=append
#SBATCH --time=4:00:00
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=26
#SBATCH --gres=gpu:4
#SBATCH --mem=128G
#SBATCH --requeue
#SBATCH --signal=B:USR1@180

command=(concap run --similarity tiles --device cuda "$@")
max_requeues=20
stop_seconds=120

# SLURM sends USR1 to this shell shortly before the time limit. scancel sends TERM to every process of the job.
warned=0
trap 'warned=1' USR1
"${command[@]}" &
driver=$!
trap '' TERM

# Polled, since bash can lose the exit status when a signal interrupts `wait`.
running() { kill -0 "$driver" 2>/dev/null; }
while running && ((!warned)); do sleep 0.2; done

if running; then
    kill -TERM "$driver"
    deadline=$((SECONDS + stop_seconds))
    while running && ((SECONDS < deadline)); do sleep 0.2; done
    running && kill -KILL "$driver" # deep in a library call. Finished blocks survive that too.
fi
wait "$driver"
status=$?

# Only a stop that this script asked for is requeued: 75, or death by the TERM or the KILL above.
if ((!warned || (status != 75 && status != 143 && status != 137))); then
    exit "$status"
fi
requeues=${SLURM_RESTART_COUNT:-0}
if ((requeues < max_requeues)); then
    echo "concap: The time limit is near. Requeue $((requeues + 1)) of at most $max_requeues." >&2
    scontrol requeue "$SLURM_JOB_ID" || echo "concap: SLURM refused the requeue. Submit the job again." >&2
else
    echo "concap: Unfinished after $requeues requeues. Submit the job again to continue." >&2
fi
exit 75
