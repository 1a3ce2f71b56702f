# shellcheck shell=bash
# './dev test' and './dev lint' leave libtorch to .ci/libtorch.
if [[ ${command:-} == example || ${command:-} == bench ]]; then
  debian bible-kjv bible-kjv-text || echo "dev: without those packages, give --text FILE" >&2
  use_libtorch
fi
