"""The dry run of a notebook, from the parameters that the notebooks share."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stt_lib.cli.workbook.notebooks import check_result_paths, read_default_parameters, validate_parameters
from stt_lib.evaluation.dry_run import DryRunReport, run_dry
from stt_lib.evaluation.loading import load_benchmark
from stt_lib.evaluation.study import split_arguments
from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.inference.models import Models
from stt_lib.methods.registry import configure, find_method
from stt_lib.support.parameters import as_list, parse_parameter
from stt_lib.types import Item, are_all_clips

_MODEL_ROLES = {"encoders": "encoder", "other_encoder": "encoder", "mllms": "mllm", "smaller_mllm": "mllm"}


def dry_run_notebook(notebook: Path, parameters: Mapping[str, Any], output_directory: str | Path) -> DryRunReport:
    parameters = read_default_parameters(notebook) | validate_parameters(notebook, parameters)
    values = {name: value for name, value in parameters.items() if value not in (None, "None", [], "[]")}
    benchmark = str(values.get("benchmark", "sample"))
    default_method = "caption-hybrid" if "captions" in benchmark or "flickr" in benchmark else "stt"  # no references
    methods = [find_method(spec) for spec in as_list("methods", values.get("methods", default_method))]
    overrides: dict[str, Any] = {name: values[name] for name in ("k", "m", "frames", "gallery_limit") if name in values}
    overrides |= split_arguments(values.get("settings"), methods)[1]
    settings = configure(values.get("preset", "laptop"), **overrides, dry=True)
    options: dict[str, Any] = {name: values[name] for name in ("data_root", "gallery", "missing") if name in values}
    options["limit"] = parse_parameter("limit", values.get("limit"), int | dict[str, int] | None)
    load = partial(load_benchmark, benchmark, settings=settings, **options)
    seeds = as_list("seeds", values.get("seeds", settings.seed))
    other_models = [
        (role, model) for name, role in _MODEL_ROLES.items() if name in values for model in as_list(name, values[name])
    ]

    def get_requirements(items: Sequence[Item], models: Models) -> Requirements:
        only_clips = are_all_clips(items)
        return combine_requirements(*(method.get_requirements(models.settings, only_clips) for method in methods))

    report = run_dry(notebook.stem, benchmark, load, get_requirements, settings, seeds, other_models, output_directory)
    if "methods" not in parameters:
        report.notes.append(f"The counts are those of {default_method} on this data. The notebook's may differ.")
    with report.collect_errors():
        check_result_paths(notebook, Path(output_directory).expanduser())
    return report
