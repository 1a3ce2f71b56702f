# shellcheck shell=bash
pypi torch numpy
debian python3-dev || true # DeepSpeed compiles its kernel on first use
pypi 'deepspeed>=0.20' bitsandbytes
