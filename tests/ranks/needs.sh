# shellcheck shell=bash
debian libopenmpi-dev openmpi-bin || [[ ${command:-} != example ]] || exit 1
source tests/checkpoint/needs.sh
debian iproute2 || true
