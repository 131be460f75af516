"""What a run would need, and whether it could succeed. A dry run loads no weights and writes nothing."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import torch

from stt_lib.errors import SttError
from stt_lib.evaluation import preflight
from stt_lib.evaluation.evaluator import apply_protocol
from stt_lib.evaluation.preflight import CAPTIONS, TEXTS, VIEWS
from stt_lib.index.requirements import Requirements
from stt_lib.inference.models import Models
from stt_lib.models.hardware import diagnose_gpu, select_hardware
from stt_lib.settings import Settings, get_cache_directory
from stt_lib.types import Benchmark, Item
from stt_lib.views import GRID_SIZE

# Seconds per view or caption and per parameter, from the default models on two cores in float32 (docs/performance.md).
_ENCODER_SECONDS, _MLLM_SECONDS = 0.38 / 375e6, 1.0 / 507e6
# The paper's encoders, whose seconds per view are scaled by their arithmetic. Their parameter counts would mislead.
_SECONDS_PER_VIEW = {
    "timm/vit_base_patch32_clip_224.openai": 0.1,
    "timm/vit_large_patch14_clip_224.openai": 1.75,
    "laion/CLIP-ViT-bigG-14-laion2B-39B-b160k": 10.5,
}
_SPEEDUPS = {"cuda": 300, "mps": 20}  # over two cores; not measured


class _ModelStatus(NamedTuple):
    entry: dict[str, Any]  # for `DryRunReport.models`
    parameter_count: float = 0
    error: str = ""


@dataclass
class DryRunReport:
    """The content of `--dry-run --json`. Sizes are in bytes, and `counts` is the work that is not yet `cached`."""

    name: str
    data: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    models: list[dict[str, Any]] = field(default_factory=list)
    cached: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    estimates: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add_problem(self, message: str) -> None:
        if message and message not in self.problems:
            self.problems.append(message)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Turn an `SttError` into a problem, so that the other checks still run."""
        try:
            yield
        except SttError as error:
            self.add_problem(str(error))

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, "ready": not self.problems, **asdict(self)}

    def __str__(self) -> str:
        data, estimates = self.data, self.estimates
        units = {"queries": "queries", "gallery": "in the gallery"}
        sizes = ", ".join(f"{data[key]:,} {unit}" for key, unit in units.items() if data.get(key))
        rows = [("Data", f"{data['name']}: in place, {sizes}" if data["in_place"] else f"{data['name']}: not usable")]
        rows += [("Device", "{device} ({name}), {precision}".format(**self.hardware))] if self.hardware else []
        for model in self.models:
            size = _format_bytes(model["bytes"]) if model["bytes"] else "size unknown"
            state = f"{size}, {'downloaded' if model['downloaded'] else 'not downloaded'}"
            rows.append((model["role"], f"{model['repository']}, {state}" if model["repository"] else model["name"]))
        for name, count in self.counts.items():
            qualifier = "about " if name == TEXTS and count else ""
            rows.append((name.split()[0].title(), f"{self.cached[name]:,} cached, {qualifier}{count:,} to do"))
        if estimates:
            disk, memory = _format_bytes(estimates["disk"]), _format_bytes(estimates["memory"])
            time = f", {_format_duration(estimates['seconds'])} of model time" if "seconds" in estimates else ""
            rows.append(("Estimates", f"{disk} more disk, {memory} of memory on the device{time}"))
        rows += [("Note", note) for note in self.notes] + [("Problem", problem) for problem in self.problems]
        verdict = "This run could not succeed." if self.problems else "Nothing was found that would stop this run."
        return "\n".join([f"Dry run of {self.name}", *(f"  {label:<10} {text}" for label, text in rows), verdict])


def run_dry(
    name: str,
    data_name: str,
    load_benchmark: Callable[[], Benchmark],
    get_requirements: Callable[[Sequence[Item], Models], Requirements],
    settings: Settings,
    seeds: Sequence[int] = (),
    other_models: Sequence[tuple[str, str]] = (),
    output_directory: str | Path | None = None,
) -> DryRunReport:
    """`settings.dry` must be set. `other_models` are further models to check, each as its role and name."""
    report, benchmark = DryRunReport(name, {"name": data_name, "in_place": False}), None
    with report.collect_errors():
        benchmark = load_benchmark()
        report.data = {"name": benchmark.label, "in_place": True, "queries": len(benchmark.queries)}
        report.data["gallery"] = len(benchmark.gallery)
        settings = apply_protocol(benchmark, settings)
    if output_directory and not _is_writable(output_directory):
        report.add_problem(f"Cannot write to the directory {output_directory}. Choose another.")
    try:
        select_hardware(settings.device)
    except SttError as error:  # the models can still be listed
        report.add_problem(str(error))
        settings = settings.but(device="cpu")
    with report.collect_errors():
        models = Models(settings)
        requirements = get_requirements(benchmark.gallery if benchmark else (), models)
        hardware = models.hardware
        report.hardware = asdict(hardware) | {"name": hardware.describe(), "memory": hardware.memory}
        report.notes += filter(None, [diagnose_gpu(settings.device)])
        if requirements.prompts:
            report.notes.append("The method's own prompts are not counted, and add to the time.")
        pending = _count_work(report, benchmark, requirements, models, seeds) if benchmark else None
        required = preflight.list_models(requirements, settings, bool(benchmark and benchmark.descriptions))
        active_models = []  # a model whose outputs are all cached need not be available
        for role, model_name in required:
            status = _inspect_model(report, role, model_name, models)
            if pending is None or preflight.has_work(role, requirements, pending):
                active_models.append(status)
                report.add_problem(status.error)
        for role, model_name in other_models:
            if model_name != getattr(settings, role):
                report.add_problem(_inspect_model(report, role, model_name, models).error)
        vector_count = report.counts[VIEWS] + report.counts.get(TEXTS, 0) if VIEWS in report.counts else 0
        if vector_count and requirements.regions and benchmark:
            vector_count += GRID_SIZE**2 * sum(models.features.find_missing_regions(benchmark.gallery))
        _estimate_space(report, active_models, vector_count, models)
        if pending is not None:
            _estimate_time(report, active_models, pending, hardware.device_type)
    return report


def _count_work(
    report: DryRunReport, benchmark: Benchmark, requirements: Requirements, models: Models, seeds: Sequence[int]
) -> Counter[str] | None:
    """Fill in the report's counts, and return the pending work, or None if it cannot be counted."""
    models_by_seed = [models.with_settings(models.settings.but(seed=seed)) for seed in seeds] or [models]
    with report.collect_errors():
        preflight.check_regions(requirements, models)
    with report.collect_errors():
        total, pending = preflight.count_work(requirements, benchmark.queries, benchmark.gallery, models_by_seed)
        report.counts = {name: pending[name] for name, count in total.items() if count}
        report.cached = {name: total[name] - pending[name] for name in report.counts}
        return pending
    return None


def _inspect_model(report: DryRunReport, role: str, spec: Any, models: Models) -> _ModelStatus:
    """Add a model to the report. Its size comes from its files, or from the hub's listing of them."""
    name = spec if isinstance(spec, str) else spec.name
    entry: dict[str, Any] = {"role": role, "name": name, "repository": name, "bytes": None, "downloaded": False}
    report.models.append(entry)
    try:
        model = preflight.find_model(role, spec, models)
        entry["repository"] = getattr(model, "repository", name)
        if not (checkpoints := preflight.get_checkpoints(model)):  # a server, or a custom encoder
            entry |= {"name": "{model}, {revision}".format(**model.get_identity()), "repository": None}
            entry["downloaded"] = None
            preflight.prepare_model(model)
            return _ModelStatus(entry)
        main, incomplete = checkpoints[0], [checkpoint for checkpoint in checkpoints if checkpoint.missing_files]
        entry |= {"repository": main.name, "downloaded": not incomplete, "revision": main.revision}
        entry["bytes"] = sum(path.stat().st_size for path in main.weights)
        for checkpoint in incomplete:
            if checkpoint.local:
                checkpoint.fetch()  # raises an error that names the missing files
            entry["bytes"] = max(entry["bytes"], sum(checkpoint.list_remote_files().values()))
        config = main.config if main.format.config_name else {}
        is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
        return _ModelStatus(entry, entry["bytes"] / (2 if is_half else 4))
    except SttError as error:
        return _ModelStatus(entry, error=str(error))


def _estimate_space(report: DryRunReport, statuses: Sequence[_ModelStatus], vector_count: int, models: Models) -> None:
    """Estimate the disk and the device memory that are needed, and add a problem if either is lacking."""
    hardware = models.hardware
    cache_bytes = vector_count and 2 * 2 * vector_count * (models.features.encoder.width or 1024)  # float16, twice
    download_bytes = sum(status.entry["bytes"] or 0 for status in statuses if status.entry["downloaded"] is False)
    weight_bytes = sum(status.parameter_count for status in statuses) * hardware.dtype.itemsize
    report.estimates["disk"] = download_bytes + cache_bytes
    report.estimates["memory"] = int(1.2 * weight_bytes + 1e9)  # with room for activations
    if weight_bytes > hardware.memory and not models.settings.ray:
        report.add_problem(
            f"The weights take {_format_bytes(weight_bytes)} in {hardware.precision}, and the device has "
            f"{_format_bytes(hardware.memory)}. Choose a larger device, a lower precision or smaller models."
        )
    bytes_by_device = Counter[int]()
    for directory, size in ((Path(hub.constants.HF_HUB_CACHE), download_bytes), (get_cache_directory(), cache_bytes)):
        ancestor = _find_existing_ancestor(directory)
        bytes_by_device[ancestor.stat().st_dev] += size
        if size and not _is_writable(directory):
            report.add_problem(f"Cannot write to {directory}. Set STT_CACHE or HF_HOME to another directory.")
        elif size and bytes_by_device[ancestor.stat().st_dev] > (free := shutil.disk_usage(ancestor).free):
            report.add_problem(f"{directory} has only {_format_bytes(free)} free. Set STT_CACHE or HF_HOME elsewhere.")


def _estimate_time(report: DryRunReport, statuses: Sequence[_ModelStatus], pending: Counter[str], device: str) -> None:
    """Scale the default models' times by the parameter counts. A text costs a quarter of a view."""
    seconds = 0.0
    for entry, parameter_count, _ in statuses:
        if entry["role"] == "encoder":
            seconds_per_view = _SECONDS_PER_VIEW.get(entry["repository"], _ENCODER_SECONDS * parameter_count)
            seconds += (pending[VIEWS] + pending[TEXTS] / 4) * seconds_per_view
    generator_sizes = [status.parameter_count for status in statuses if status.entry["role"] in ("mllm", "captioner")]
    seconds += pending[CAPTIONS] * _MLLM_SECONDS * max(generator_sizes, default=0)
    report.estimates["seconds"] = round(seconds / _SPEEDUPS.get(device, torch.get_num_threads() / 2))
    if device in _SPEEDUPS:
        report.notes.append("No GPU has been timed, so the time is a guess from a CPU's.")


def _find_existing_ancestor(directory: str | Path) -> Path:
    path = Path(directory).expanduser().absolute()
    return next(ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor))


def _is_writable(directory: str | Path) -> bool:
    ancestor = _find_existing_ancestor(directory)
    return ancestor.is_dir() and os.access(ancestor, os.W_OK)


def _format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _format_duration(seconds: int) -> str:
    if seconds < 90:
        return f"{seconds} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
