# shellcheck shell=bash
debian nlohmann-json3-dev || true # without these the tests are skipped
(pypi safetensors numpy) || true
