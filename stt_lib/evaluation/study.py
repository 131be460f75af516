"""A notebook's benchmark, settings and seeds, and the comparisons that it runs on them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import PositiveInt

from stt_lib.datasets.tables import Columns, GallerySource
from stt_lib.errors import SttError
from stt_lib.evaluation.evaluator import apply_protocol, build_indexes, evaluate_method
from stt_lib.evaluation.loading import load_benchmark, sample_queries
from stt_lib.evaluation.runs import Run
from stt_lib.evaluation.summaries import compute_random_baseline
from stt_lib.index.index import Index
from stt_lib.inference.models import Models, make_models_key
from stt_lib.methods.method import Method
from stt_lib.methods.registry import MethodSpec, bind_method, configure, dump_settings, find_method
from stt_lib.settings import Settings, normalize_setting_name
from stt_lib.support.files import export_folder
from stt_lib.support.parameters import as_list, parse_parameter
from stt_lib.support.usage import record_usage


class Study:
    """Each comparison returns per-query values for `summarize`. Arguments may be text, as papermill passes them."""

    def __init__(
        self,
        benchmark: Any = "sample",
        preset: str = "laptop",
        seeds: Iterable[int] | int | str = (0,),
        limit: int | Mapping[str, int] | str | None = None,
        *,
        data_root: str | Path | None = None,
        gallery: GallerySource | None = None,
        columns: Columns | None = None,
        missing: str = "refuse",
        settings: Mapping[str, Any] | str | None = None,
        gallery_limit: int | str | None = None,
        methods: Iterable[MethodSpec] | MethodSpec = "stt",
    ) -> None:
        """`benchmark` is as in `load_benchmark`. `settings` may also hold arguments of your functions in `methods`."""
        self._arguments, overrides = split_arguments(settings, methods)
        if (size := parse_parameter("gallery_limit", gallery_limit, int | None)) is not None:
            overrides = {"gallery_limit": size} | overrides
        self.settings = configure(preset, **overrides)
        self.seeds = [self.settings.but(seed=seed).seed for seed in as_list("seeds", seeds)]
        if "seed" in self.settings.model_fields_set:
            raise SttError("Give seeds in the parameter `seeds`, not in `settings`.")
        options: dict[str, Any] = {"data_root": data_root, "gallery": gallery, "columns": columns, "missing": missing}
        options["limit"] = parse_parameter("limit", limit, int | dict[str, int] | None)
        self.benchmark = load_benchmark(benchmark, settings=self.settings, **options)
        self.metric = self.benchmark.metrics[0]
        self.checkpoints: list[dict[str, str]] = []
        """Every model that a run of this study has used."""
        self.runs: dict[tuple[str, int], dict[str, Any]] = {}
        """The record of each run, by the `run` and `seed` of its values."""

    @property
    def chance(self) -> float:
        """The expected headline metric of a random ranking."""
        return compute_random_baseline(self.benchmark, self.metric)

    def prefer(self, **settings: Any) -> None:
        """Apply `settings` as defaults, which the study's explicit settings override."""
        self.settings = self.settings.but(**settings | self.settings.explicit_values)

    def split(self, limit: int | Mapping[str, int] | str | None) -> tuple[Study, Study]:
        """Return a study of every query at the first seed, and one of a seeded subset at every seed.

        `limit` is the subset's size, or a size for each task. If it is None or covers every query, both are this study.
        """
        size = parse_parameter("limit", limit, PositiveInt | dict[str, PositiveInt] | None)
        if size is None or (sampled := sample_queries(self.benchmark, size)) is self.benchmark:
            return self, self
        full_study, subset_study = copy(self), copy(self)
        full_study.seeds, subset_study.benchmark = self.seeds[:1], sampled
        return full_study, subset_study

    def among(self, values: pd.DataFrame) -> pd.DataFrame:
        """Select this study's queries from the `values` of a larger study, and give them its label."""
        is_selected = values["query"].isin([query.id for query in self.benchmark.queries])
        return values[is_selected].assign(benchmark=self.benchmark.label)

    def run(self, method: MethodSpec = "stt", **changes: Any) -> Run:
        """Run `method` once, at the first seed unless `changes` has a `seed`."""
        method, settings = self._bind_method(method, changes)
        return self._run_method(method, build_indexes(self.benchmark, Models(settings)), settings)

    @contextmanager
    def toolkit(self, **changes: Any) -> Iterator[Models]:
        """Yield the study's models, for a notebook that calls them directly."""
        settings = apply_protocol(self.benchmark, self.settings.but(**{"seed": self.seeds[0], **changes}))
        with record_usage() as usage:
            yield Models(settings)
        self.add_checkpoints(usage.describe_models())

    def values(self, method: MethodSpec = "stt", **changes: Any) -> pd.DataFrame:
        """Return one system's values at every seed, or at the `seed` in `changes`."""
        self._require_labels()
        seeds = [changes.pop("seed")] if "seed" in changes else self.seeds
        method = find_method(method)  # once, so that every seed runs the same code
        return pd.concat([self.run(method, seed=seed, **changes).values for seed in seeds], ignore_index=True)

    def compare(self, systems: Mapping[str, Any] | Iterable[MethodSpec] | MethodSpec) -> pd.DataFrame:
        """Run methods, or named systems such as {"OT": {"transport": "ot"}, "mine": product}.

        The names are in the column `system`.
        """
        named = systems if isinstance(systems, Mapping) else _name_methods(systems)
        changes = {name: spec if isinstance(spec, Mapping) else {"method": spec} for name, spec in named.items()}
        for spec in changes.values():  # an unknown method fails before any work
            find_method(spec.get("method", "stt"))
        return pd.concat([self.values(**spec).assign(system=name) for name, spec in changes.items()], ignore_index=True)

    def record(self, methods: Iterable[MethodSpec] | MethodSpec) -> pd.DataFrame:
        """As `compare`, but also save each run, redacted and with any submission files, in the export directory."""
        frames = []
        for (name, method), seed in product(_name_methods(methods).items(), self.seeds):
            run = self.run(method, seed=seed)
            if seed == self.seeds[0] or run.captions:  # only captions depend on the seed
                run.save(export_folder() / re.sub(r"[^\w+-]+", "_", f"{name}-seed{seed}"), redact=True)
            frames.append(run.values.assign(system=name))
        return pd.concat(frames, ignore_index=True)

    def sweep(self, method: MethodSpec = "stt", **grid: Any) -> pd.DataFrame:
        """Run every combination of the settings or arguments in `grid`. Each has a column of its name.

        A name that is already a column, such as `text` or `group`, gets a trailing underscore.
        """
        points = [dict(zip(grid, point, strict=True)) for point in product(*(as_list(*axis) for axis in grid.items()))]
        seeds, method = self.seeds[:1] if "seed" in grid else self.seeds, find_method(method)
        systems = [self._bind_method(method, {"seed": seed} | point) for seed, point in product(seeds, points)]
        self._require_labels()
        indexes, frames = build_indexes(self.benchmark, Models(systems[-1][1])), []
        # Grids usually ascend, and once the largest k or m has run, the smaller ones are cached.
        for bound_method, settings in reversed(systems):
            if make_models_key(settings) != indexes[0].models.key:
                indexes = build_indexes(self.benchmark, Models(settings))
            values = self._run_method(bound_method, indexes, settings).values
            parameters = dump_settings(settings) | bound_method.get_arguments(settings)
            spellings = {name.lower(): name for name in parameters}
            for grid_name in grid:
                column = name = grid_name if grid_name in parameters else spellings[grid_name.lower()]
                while column in values and name != "seed":
                    column += "_"
                values = values.assign(**{column: [parameters[name]] * len(values)})
            frames.append(values)
        return pd.concat(frames[::-1], ignore_index=True)

    def add_checkpoints(self, checkpoints: Mapping[str, dict[str, str]]) -> None:
        self.checkpoints += [checkpoint for checkpoint in checkpoints.values() if checkpoint not in self.checkpoints]

    def _bind_method(self, spec: MethodSpec, changes: Mapping[str, Any]) -> tuple[Method, Settings]:
        method = find_method(spec).bind(self._arguments)
        method, settings = bind_method(method, self.settings, {"seed": self.seeds[0], **changes})
        return method, apply_protocol(self.benchmark, settings)

    def _require_labels(self) -> None:
        if not self.benchmark.labelled:
            raise SttError(f"{self.benchmark.name} has no public labels to compare on. Use its validation split.")

    def _run_method(self, method: Method, indexes: list[Index], settings: Settings) -> Run:
        run = evaluate_method(self.benchmark, method, indexes, settings)
        self.add_checkpoints(run.record["checkpoints"])
        self.runs[run.values["run"].iloc[0], settings.seed] = run.record
        return run


def split_arguments(
    settings: Mapping[str, Any] | str | None, methods: Iterable[MethodSpec] | MethodSpec
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a study's `settings` into the arguments of the user's functions among `methods`, and the rest.

    As in `evaluate`, an argument hides the setting of its name. A listed built-in method still gets its parameter.
    """
    found_methods = [find_method(spec) for spec in as_list("methods", methods)]
    spellings = {name.lower(): name for method in found_methods for name in method.bound_names}
    built_in_names = {name for method in found_methods for name in method.setting_names}
    arguments, overrides = {}, {}
    for name, value in (parse_parameter("settings", settings, dict[str, Any] | None) or {}).items():
        normalized_name = normalize_setting_name(name)
        if normalized_name in spellings:
            arguments[spellings[normalized_name]] = value
        if normalized_name not in spellings or normalized_name in built_in_names:
            overrides[name] = value
    return arguments, overrides


def _name_methods(specs: Iterable[MethodSpec] | MethodSpec) -> dict[str, Method]:
    """Name each method by its function, or by its FILE.py:NAME where two functions share a name."""
    pairs = [(spec, find_method(spec)) for spec in as_list("methods", specs)]
    counts = Counter(method.name for _, method in pairs)
    methods = {}
    for spec, method in pairs:
        name = spec if isinstance(spec, str) and counts[method.name] > 1 else method.name
        if name in methods:
            raise SttError(f"Two methods are called {name}. Rename one, or compare {{'a name': method, ...}}.")
        methods[name] = method
    return methods
