# shellcheck shell=bash
source examples/fashion_mnist/needs.sh
debian nlohmann-json3-dev || [[ ${command:-} == test || ${command:-} == lint ]] || exit 1
