#!/bin/bash
# A SLURM job that trains until it is done, across wall-time limits and machine faults.
#
#   sbatch --ipus=4 scripts/slurm_job.sh job.yaml [KEY=VALUE ...]
#
# Sites differ in how a job asks for IPUs: --ipus=N, --gres=ipu:N or a partition. Give yours to sbatch.
# Set POPLAR_SDK to the SDK's folder and VENV to your virtual environment, unless both are active already.
#
#SBATCH --job-name=ipu-kit
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

readonly WORTH_REQUEUEING=75
max_requeues=${MAX_REQUEUES:-20}

if [[ -n ${POPLAR_SDK:-} && -z ${POPLAR_SDK_ENABLED:-} ]]; then
    source "$POPLAR_SDK/enable" || exit 1
fi
if [[ -n ${VENV:-} ]]; then
    source "$VENV/bin/activate" || exit 1
fi

# So that a requeued job does not compile again. The job's own cache_path comes first.
export POPART_CACHE_DIR=${POPART_CACHE_DIR:-$PWD/ipu-kit-cache}

# In the background, since bash runs no trap while a foreground command runs.
ipu-kit train "$@" --resume &
job=$!
trap 'interrupted=1; kill -TERM "$job" 2>/dev/null' TERM INT

# A signal ends `wait` early, while the job is still saving.
interrupted=1
while ((interrupted)); do
    interrupted=0
    wait "$job"
    status=$?
done

if ((status == WORTH_REQUEUEING)); then
    # scancel sends the same signal as the wall-time warning, but the job is then no longer running.
    if [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") != RUNNING ]]; then
        echo "Not requeued: the job was cancelled or preempted." >&2
    elif ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
        echo "Not requeued: that was attempt $((max_requeues + 1)). MAX_REQUEUES sets the limit." >&2
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
