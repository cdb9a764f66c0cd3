#!/bin/sh
# Tests f4gemm, installed, on the oldest release of each dependency that pyproject.toml admits.
# They go into build/oldest, which takes 7 GB where torch is a CUDA build.
set -eu
python=${1:-python3.10}
[ $# -eq 0 ] || shift
cd "$(dirname "$0")/../.."
bin=build/oldest/bin

"$python" -m venv build/oldest
$bin/python -m pip install --quiet --disable-pip-version-check uv
install="$bin/uv pip install --quiet --no-cache --python $bin/python"
$install --resolution lowest-direct --requirement pyproject.toml \
    --extra emulator --extra cuda --extra plot
$install --resolution lowest-direct --no-deps 'amd-aiter>=0.1.7.post2.dev18'
$install pytest hypothesis markdown-it-py pandas
$install --no-deps --reinstall .
$bin/uv pip list --quiet --python $bin/python

# These build kernels with the pinned Triton, and torch brings its own.
exec $bin/pytest --ignore tests/gpus/cdna/test_build.py --ignore tests/gpus/cdna/test_cross_check.py \
    --ignore tests/emulator "$@"
