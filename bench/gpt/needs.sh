# shellcheck shell=bash
source examples/gpt/needs.sh
