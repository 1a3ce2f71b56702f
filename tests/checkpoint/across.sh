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
if cmp -s "$folder/first" "$folder/second"; then exit 1; fi
