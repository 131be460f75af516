"""The public names of caption search."""

# ruff: noqa: F401
from stt_lib.captions.contrast import words_against_meaning
from stt_lib.captions.t5_tuning import Recipe, find_t5, make_default_t5, tune, tuning_losses
