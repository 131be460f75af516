#!/bin/sh
# On a machine with an NVIDIA GPU: run the quick tests, CUDA's included, and time the paper's models at full size.
# It needs no network. Arguments go to the benchmark, as in --out results.
cd "$(dirname "$0")/../.." || exit
python -c 'import torch; assert torch.cuda.is_available(), "torch finds no CUDA device"' || exit
python -m pytest tests -m "not real_models"
tests_status=$?
python -m tools.bench pipeline indexing captions --random-weights "$@" && exit $tests_status
