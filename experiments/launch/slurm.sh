#!/usr/bin/env bash
# Trains on a Slurm cluster, one process a GPU, and goes on through time limits, preemptions and outages.
# From a checkout with `.venv/bin/pip install ".[cuda]"`, and with a work directory that every node sees:
#
#     sbatch --nodes=2 experiments/launch/slurm.sh --config=gpt2 --workdir=/shared/runs/gpt2
#
#SBATCH --job-name=gptjax
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

# In an array, each task trains one run of a sweep. One task's SLURM_JOB_ID also names the whole array.
job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    if [ "${1:-}" = sweep ]; then
        set -- "$@" "--index=$SLURM_ARRAY_TASK_ID"
    fi
fi

# Five minutes before the time limit (USR1), and when preempted or cancelled (TERM), the trainers are told to save
# and stop. The signal goes through scancel, since srun answers one of its own by killing them.
stop_trainers() {
    signalled=true stopped=true
    scancel --signal=TERM "$job"
}
out_of_time=false stopped=false
trap 'out_of_time=true; stop_trainers' USR1
trap stop_trainers TERM

# The job ends with this script, and each signal cuts a wait short.
await() {
    signalled=true
    while $signalled; do
        signalled=false
        wait "$1"
        ended_with=$?
    done
}

# Status 2 is a mistake or a divergence, which a restart would repeat. 75 is an outage of the storage, the network or
# another host, and gets 20 restarts; a crash gets 3. An hour of training starts both counts afresh.
outages=0 crashes=0 status=143
until $stopped; do
    began=$SECONDS
    srun "${PYTHON:-.venv/bin/python}" -m gptjax.main "$@" &
    await $!
    status=$ended_with
    ((SECONDS - began < 3600)) || outages=0 crashes=0
    case $status in
        0 | 2) break ;;
        75) ((++outages <= 20)) || break ;;
        *) ((++crashes <= 3)) || break ;;
    esac
    if ! $stopped; then
        echo "The trainers ended with status $status. They start again in ${PAUSE_SECONDS:=30} seconds." >&2
        sleep "$PAUSE_SECONDS" &
        await $!
    fi
done
# Slurm itself requeues a preempted job, and a cancelled one must stay so.
if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$job"
fi
exit "$status"
