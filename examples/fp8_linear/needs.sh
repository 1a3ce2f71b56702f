# shellcheck shell=bash
source examples/fashion_mnist/needs.sh
