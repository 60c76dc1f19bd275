#!/bin/bash
# Lends one job's GPUs to a gpulb fleet, and drains them before the time limit.
#
#   export GPULB_AGENT_SECRET=... AGENT_OPTIONS="--proxy lb"
#   sbatch engine.sbatch vllm serve Qwen/Qwen3-8B
#
# The engine's command gets --host and --port, as vLLM, SGLang and llama-server take them.
# To end a job early and lose nothing: scancel --batch --signal=USR1 JOB
#
#SBATCH --job-name=gpulb-engine
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180

set -u
: "${GPULB_AGENT_SECRET:?must hold the value of agents.secret}"
: "${AGENT_OPTIONS:?must hold at least --proxy URL}"
: "${1:?give the command that starts the engine}"

port=${ENGINE_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # Jobs may share a node.
read -ra options <<<"$AGENT_OPTIONS"

env -u GPULB_AGENT_SECRET "$@" --host "${ENGINE_HOST:-0.0.0.0}" --port "$port" &
engine=$!
# Slurm's CUDA_VISIBLE_DEVICES tells the agent which GPUs are the job's.
gpulb agent --backend "http://localhost:$port" --name "slurm-$SLURM_JOB_ID" \
    --drain-timeout 150s "${options[@]}" &
agent=$!

# Wait for the warning, or for either of them to end.
warned=
trap 'warned=yes' USR1 TERM
wait -n
status=$?
[[ $warned ]] && status=0
trap '' USR1 TERM

kill -TERM "$agent" 2>/dev/null
wait "$agent"
kill -TERM "$engine" 2>/dev/null
wait "$engine"
exit "$status"
