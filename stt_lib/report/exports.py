"""Public names that other packages define. A stub can only import from within its own package."""

# ruff: noqa: F401
from stt_lib.datasets.benchmarks.manifests import is_republishable, published
from stt_lib.datasets.benchmarks.sample import ask_sample
from stt_lib.datasets.caption_files import dump_captions, redact_captions
from stt_lib.evaluation.analysis import compute_task_differences, select_shared_seeds, target_places, worst_queries
from stt_lib.evaluation.intervals import Estimate
from stt_lib.evaluation.loading import sample_queries
from stt_lib.evaluation.metrics import compute_metric
from stt_lib.evaluation.provenance import get_package_versions, hash_source_code
from stt_lib.evaluation.records import Record, check_agreement, keep, quoted, read_record
from stt_lib.evaluation.runs import Run
from stt_lib.evaluation.summaries import MEAN, describe_query, difference, level, split_by_task
from stt_lib.evaluation.tuning import choose, halves, out_of_fold, split_references, tune_and_test
from stt_lib.media.directories import scan_directory
from stt_lib.media.images import load_frames, load_image
from stt_lib.methods.explain import compute_heat_maps, match, normalize_heat_map
from stt_lib.methods.feedback import apply_feedback, compute_normal_scores, compute_rocchio_direction
from stt_lib.methods.method import MethodSpec, find_method
from stt_lib.methods.ranking import rank_queries, rank_scores, retrieve
from stt_lib.settings import Settings, data_folder, get_cache_directory
from stt_lib.storage.store import Cache
from stt_lib.support.files import export_folder, make_folder, results_folder, shipped, write_atomically
from stt_lib.support.parameters import as_list, as_texts, parse_parameter
from stt_lib.types import make_shuffle_key
