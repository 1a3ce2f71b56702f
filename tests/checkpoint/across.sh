#!/usr/bin/env bash
# across.sh CPU RUNNER CUDA: a run that moves between the executors ends with the file of one that never stopped.
set -euxo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
leg=('--test-case=one leg of a run' --no-skip)
export SEED=7
UNTIL=12 TO=$folder/straight "$1" "${leg[@]}"
UNTIL=6 TO=$folder/first "$1" "${leg[@]}"
FROM=$folder/first UNTIL=9 TO=$folder/second "$2" "$3" "${leg[@]}"
FROM=$folder/second UNTIL=12 TO=$folder/third "$1" "${leg[@]}"
cmp "$folder/straight" "$folder/third"
# State that is converted has the same bits on both.
for size in 1 2; do
  SIZE=$size FROM=$folder/first UNTIL=8 TO=$folder/cpu "$1" "${leg[@]}"
  SIZE=$size FROM=$folder/first UNTIL=8 TO=$folder/cuda "$2" "$3" "${leg[@]}"
  cmp "$folder/cpu" "$folder/cuda"
done
if cmp -s "$folder/first" "$folder/second"; then exit 1; fi
