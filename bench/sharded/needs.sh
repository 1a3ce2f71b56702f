# shellcheck shell=bash
debian libopenmpi-dev openmpi-bin
pypi torch numpy
