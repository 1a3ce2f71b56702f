# shellcheck shell=bash
debian nlohmann-json3-dev
