#!/usr/bin/env bash
# Put LMCache in .venv/lmcache, where only its own server and engine see it.
# Its requirements include CUDA packages, so only those that a CPU engine imports are installed.
set -euo pipefail
cd "$(dirname "$0")/.."

PACKAGES=(lmcache==0.5.7.post1 aiofile caio aiofiles nvtx sortedcontainers redis
    opentelemetry-exporter-prometheus)
target=.venv/lmcache

[[ -f $target/done && $(<"$target/done") == "${PACKAGES[*]}" ]] && exit
echo "Setting up: LMCache"
rm -rf "$target"
.venv/bin/python -m pip --disable-pip-version-check --quiet install --no-deps --target "$target" \
    "${PACKAGES[@]}"
echo "${PACKAGES[*]}" >"$target/done"
