#!/bin/bash
# One run as a Slurm job that requeues itself until the run is finished. The arguments go to `python -m runner`:
#
#     sbatch --time=4:00:00 --gres=gpu:1 scripts/slurm.sbatch --gin configs/rainbow.gin --env Breakout
#
# Or they name a script that calls runner.learn or runner.resumable, with its own arguments:
#
#     sbatch --time=4:00:00 scripts/slurm.sbatch train.py --seed 1
#
#SBATCH --job-name=rl-runner
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@20

max_crashes=3  # In a row.
max_outages=10 # Of the mirror, in a row. The job waits 1, 2, 4 and so on minutes between them: 8.5 hours in all.
python=${RUNNER_PYTHON:-${RUNNER_VENV:-.venv}/bin/python}
[[ $RUNNER_PYTHON || -x $python ]] || python=python3
[[ $1 == *.py ]] && script=1 || set -- -m runner "$@"
[[ ! $script && " $* " == *" --fresh "* ]] && { echo "Leave out --fresh: each requeue would start the run over."; exit 2; }

# One task of an array has the array's own id, and requeueing that would requeue them all.
job=$SLURM_JOB_ID
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
crashes=${RUNNER_CRASH_NOTES:-.}/slurm-$job.crashes
((SLURM_RESTART_COUNT)) || rm -f "$crashes"

pass_on() { signalled=1; [[ $pid ]] && kill "-$1" "$pid" 2>/dev/null; }
pid='' signalled=''
trap 'pass_on USR1' USR1
trap 'pass_on TERM' TERM

end=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e)}
if [[ $end =~ ^[0-9]+$ && " $* " != *" --max_time"* ]]; then
    left=$((end - $(date +%s)))
    limit=$((left > 480 ? left - 120 : left * 3 / 4))s
    [[ $script ]] && export RUNNER_MAX_TIME=$limit || set -- "$@" --max_time "$limit"
fi
if [[ $SLURM_JOB_GPUS || ${SLURM_GPUS_ON_NODE:-${SLURM_GPUS:-0}} != 0 ]]; then
    [[ $script || " $* " == *" --device"[\ =]"cpu "* ]] || set -- "$@" --device gpu
fi

echo "Job $job, start $((SLURM_RESTART_COUNT + 1)), on $HOSTNAME at $(date)."
status=75
if [[ ! $signalled ]]; then
    # In the background, since a shell runs no trap while a foreground command runs. A trap interrupts `wait`.
    "$python" "$@" &
    pid=$!
    while signalled=''; wait "$pid"; status=$?; [[ $signalled ]]; do :; done
fi

end_job() { rm -f "$crashes"; exit "$status"; }
minutes=0
case $status in
0 | 2 | 3 | 5 | 126 | 127) end_job ;; # Finished or refused, or there is no Python.
75 | 138 | 143) rm -f "$crashes" ;;   # Stopped. The last two are USR1 and TERM before Python could catch them.
4) # The storage has failed. A mirror may be back later.
    [[ $script || " $* " == *" --mirror"* ]] && echo 4 >>"$crashes" || end_job
    outages=$(grep -cx 4 "$crashes")
    ((outages < max_outages)) || end_job
    minutes=$((2 ** (outages - 1))) ;;
*) echo "$status" >>"$crashes" && (($(grep -cvx 4 "$crashes") < max_crashes)) || end_job ;;
esac

trap '' TERM # A requeue sends it to every process of the job, also to the scontrol that sets the next start.
for _ in 1 2 3; do
    # A job that Slurm is ending was cancelled, or is being requeued already, unless its time ran out.
    state=$(squeue --noheader --jobs="$job" --format=%T,%r)
    [[ ! $state || $state == RUNNING,* || $state == *,TimeLimit ]] || break
    echo "Exit status $status: requeueing job $job."
    if scontrol requeue "$job"; then
        ((minutes)) && scontrol update JobId="$job" StartTime="now+${minutes}minutes" && echo "It waits $minutes min."
        break
    fi
    sleep 5
done
exit "$status"
