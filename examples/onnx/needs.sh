# shellcheck shell=bash
debian libonnx-dev libprotobuf-dev || [[ ${command:-} == test || ${command:-} == lint ]] || exit 1
[[ ${subcommand:-} != ranges ]] || pypi onnx onnxruntime
