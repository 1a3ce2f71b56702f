# shellcheck shell=bash
source examples/onnx/needs.sh
source tests/onnx/needs.sh
debian time pocketsphinx-testdata # which has recorded speech
pypi onnxconverter-common torch transformers
