"""The public names of MoRe."""

# ruff: noqa: F401
from stt_lib.models.mllms.base import Request
from stt_lib.querying import Sampling
from stt_lib.video.calibration import calibrate_judge
from stt_lib.video.judging import Comparison, judge_comparisons, make_prompt_fields
from stt_lib.video.methods import SIMILARITIES, compute_similarities
from stt_lib.video.narration import get_narrations, narrate_targets
from stt_lib.video.pareto import iterate_fronts, select_rovcs_pool
from stt_lib.video.sample_clips import make_query as ask_sample_clips
from stt_lib.video.tournament import VERDICTS
