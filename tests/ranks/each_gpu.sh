#!/usr/bin/env bash
# each_gpu.sh PROGRAM: runs it once for each GPU of this machine, as the ranks that nccl_processes.cu expects.
set -euo pipefail
visible=${CUDA_VISIBLE_DEVICES-$(nvidia-smi --query-gpu=uuid --format=csv,noheader 2>/dev/null || true)}
read -ra gpus <<<"${visible//[,$'\n']/ }"
if ! nvidia-smi -L &>/dev/null || ((${#gpus[@]} == 0)); then
  echo "skipped: there is no GPU"
  exit 77
fi

RANKS_FOLDER=$(mktemp -d)
trap 'rm -rf "$RANKS_FOLDER"' EXIT
export RANKS_FOLDER RANKS=${#gpus[@]} NCCL_SOCKET_IFNAME=lo
processes=()
for rank in "${!gpus[@]}"; do
  RANK=$rank CUDA_VISIBLE_DEVICES=${gpus[rank]} timeout 240 "$1" &
  processes+=($!)
done
status=0
for process in "${processes[@]}"; do wait "$process" || status=1; done
exit $status
