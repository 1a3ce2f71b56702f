#!/usr/bin/env bash
# killed.sh MPIRUN PROGRAM: a rank that is killed while it saves leaves the earlier checkpoint whole.
set -euxo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
if TO=$folder/run "$1" -n 2 "$2" '--test-case=a rank is killed while saving' --no-skip; then exit 1; fi
test -s "$folder"/.halfamp-*.tmp
cmp "$folder/run" "$folder/run.earlier"
