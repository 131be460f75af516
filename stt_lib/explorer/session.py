"""The explorer's state in memory, without the page. Slow work runs on threads, which call `on_change`."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stt_lib.errors import NoReferenceError, SttError
from stt_lib.explorer.directory import Directory
from stt_lib.explorer.history import StoredRequest
from stt_lib.explorer.indexing import IndexingJob, format_error
from stt_lib.explorer.panels import Panel, Result, get_correctable_names, make_query
from stt_lib.explorer.state import DirectoryState, StateStore
from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.methods.method import Method
from stt_lib.methods.registry import METHODS, MethodSpec, configure, find_method
from stt_lib.searching.execution import select_default_method
from stt_lib.searching.hits import Hit
from stt_lib.searching.request import Request
from stt_lib.types import Item, ParsedQuery, Query

MAX_CAPTIONS = 100
_MAX_OTHER_SUBJECTS = 4
_MLLM_DELAY = "On a CPU that can take minutes, and the model is downloaded on first use…"


class Session:
    def __init__(
        self, path: str | Path, media: str, specs: Sequence[MethodSpec], preset: str, keywords: dict[str, Any]
    ) -> None:
        """`media` is the preferred one, if any. `keywords` are settings, or arguments of a user's function."""
        self.lock = threading.RLock()
        """Held to read or change the state, and never during slow work."""
        self.on_change: Callable[[], None] = lambda: None
        methods = [find_method(spec) for spec in specs]
        argument_names = {name for method in methods for name in method.bound_names}
        argument_names -= {name for method in methods for name in method.setting_names}
        self.preset = preset
        self.setting_changes = {name: value for name, value in keywords.items() if name not in argument_names}
        self._sort_by_name = any(method.source_hash for method in methods)  # as in a search
        self.directory = Directory(path, configure(preset, **self.setting_changes), media, self._sort_by_name)
        self.store = StateStore(self.directory.path)
        self.default_method_note = ""
        self.methods: dict[str, Method] = {}
        """Those that a panel offers."""
        self.panels = self._create_panels(methods or self._select_default_methods(), keywords)
        self.method_specs = {method.name: spec for method, spec in zip(self.selected_methods, specs, strict=False)}
        self.stored_request, self.request, self.page_index = StoredRequest(), Request(), 0
        self.job: IndexingJob
        self._page_indices: dict[StoredRequest, int] = {}
        self._sampled_captions: dict[StoredRequest, list[str]] = {}
        self._candidate_subjects: dict[StoredRequest, list[str]] = {}
        self._completed_methods: set[str] = set()
        self._sampling_lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def _select_default_methods(self) -> list[Method]:
        files = self.directory.searched_files
        request = Request(("any text",), (files[0],))
        method, self.default_method_note = select_default_method(request, files, self.directory.models)
        second_names = [name for name in ("stt", "slerp") if name != method.name and self._can_run(METHODS[name])]
        return [method, *(METHODS[name] for name in second_names[:1])]

    def _create_panels(self, methods: list[Method], keywords: dict[str, Any]) -> list[Panel]:
        if len(methods) > 2:
            raise SttError(f"The explorer has two panels, and methods has {len(methods)} entries. Give one or two.")
        if len(methods) == 2 and methods[0].name == methods[1].name and methods[0] != methods[1]:  # two lambdas, say
            methods[1] = replace(methods[1], name=f"{methods[1].name} 2")
        panels = [Panel(method) for method in (*methods, None)[:2]]
        for panel, method in zip(panels, methods, strict=False):
            if not self._can_run(method):
                raise SttError(
                    f"{method.name} needs embeddings that this encoder does not give. Choose another method."
                )
            arguments = {name: value for name, value in keywords.items() if name in method.bound_names}
            panel.overrides[method.name] = arguments
            bound_method, settings = panel.configure(method, self.directory.settings, 0, 0)
            bound_method.get_arguments(settings)  # which raises if an argument has no value
        self.methods = {method.name: method for method in (*METHODS.values(), *methods) if self._can_run(method)}
        return panels

    def _can_run(self, method: Method) -> bool:
        """Whether the encoder gives what `method` needs. Any other error is shown when the method is selected."""
        features = self.directory.models.features
        if method is METHODS["joint"]:
            return features.encoder.is_joint
        if not features.encoder.has_texts:
            return method is METHODS["image"] or bool(method.source_hash)
        with suppress(SttError):
            return features.encoder.has_regions or not self.directory.get_requirements(method).regions
        return True

    # What the page shows

    @property
    def state(self) -> DirectoryState:
        return self.store.state

    @property
    def selected_methods(self) -> list[Method]:
        return [panel.selected_method for panel in self.panels if panel.selected_method]

    @property
    def active_panels(self) -> list[Panel]:
        """The panels that rank. If one default method replaces both selected methods, only the first does."""
        return [panel for panel in self.panels if panel.active_method]

    @property
    def active_methods(self) -> list[Method]:
        return [panel.active_method for panel in self.panels if panel.active_method]

    @property
    def captions(self) -> list[str]:
        request = self.stored_request.base
        return self.state.get_annotations(request).captions or self._sampled_captions.get(request, [])

    @property
    def reads_captions(self) -> bool:
        return any(map(self._needs_captions, self.active_methods))

    @property
    def correctable_names(self) -> set[str]:
        return set().union(
            *(get_correctable_names(method, self.request, self.directory) for method in self.active_methods)
        )

    @property
    def parsed_query(self) -> ParsedQuery | None:
        return next(filter(None, (panel.result.hits.parsed_query for panel in self.panels if panel.result)), None)

    @property
    def other_subjects(self) -> list[str]:
        """The reference's most probable candidate subjects, without the one in use."""
        current = self.parsed_query.subject if self.parsed_query else ""
        candidates = self._candidate_subjects.get(self.stored_request.base, [])
        return [subject for subject in candidates if subject != current][:_MAX_OTHER_SUBJECTS]

    @property
    def page_size(self) -> int:
        return 12 if len(self.active_panels) > 1 else 24

    @property
    def page_count(self) -> int:
        hit_count = max((panel.result.hits.total for panel in self.panels if panel.result), default=0)
        return math.ceil(hit_count / self.page_size)

    def get_page_hits(self, panel: Panel, pages_ahead: int = 0) -> list[tuple[int, Hit]]:
        start = (self.page_index + pages_ahead) * self.page_size
        return panel.result.get_hits(start, start + self.page_size) if panel.result else []

    # Threads

    def start_thread(self, task: Callable[[], None]) -> None:
        with self.lock:
            thread = threading.Thread(target=task, daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def wait_until_idle(self) -> None:
        """Join every thread. Indexing that another explorer preempted is resumed."""
        while True:
            with self.lock:
                threads = list(filter(threading.Thread.is_alive, self._threads))
                if not threads:
                    if not self.job.is_preempted:
                        return
                    self.start_indexing(self.job.all_views)
            for thread in threads:
                thread.join()

    # The directory

    def open_directory(self, path: str, media: str = "") -> None:
        """Reopening the same directory keeps the request and the choice of media."""
        changes = self.setting_changes | {"media": media} if media else self.setting_changes
        is_same = Path(path).expanduser().resolve() == self.directory.path.resolve()
        preferred_media = self.directory.media if is_same else ""
        self.directory = Directory(path, configure(self.preset, **changes), preferred_media, self._sort_by_name)
        self._sampled_captions, self._candidate_subjects = {}, {}
        if is_same and "media" in self.setting_changes:
            self.setting_changes = changes
        if not is_same:
            self.store, self._page_indices = StateStore(self.directory.path), {}
            self.stored_request, self.request = StoredRequest(), Request()
        self.start_indexing()
        self._rank_all_panels()

    def start_indexing(self, all_views: bool = False) -> None:
        requirements = self.directory.get_index_requirements(*self.selected_methods)
        self.job = IndexingJob(self.directory, requirements, all_views)
        self.start_thread(partial(self.job.run, lambda: self.on_change(), self._on_refresh))

    def _on_refresh(self, has_stage_ended: bool) -> None:
        """Results change only at the end of a stage, unless there are none yet."""
        with self.lock:
            for panel in self.panels:
                snapshot = panel.active_method and self.directory.get_snapshot(panel.active_method)
                is_outdated = snapshot and not (panel.result and panel.result.snapshot is snapshot)
                if is_outdated and (has_stage_ended or not (panel.result or panel.status or panel.error)):
                    self._rank_panel(panel)
            self.on_change()

    # Requests

    def search(self, reference: str, text: str) -> None:
        """`reference` is a name in the directory, a path, or empty. An invalid query clears the results."""
        text = text.strip()
        try:
            reference_id = self.directory.resolve_reference(reference).id if reference.strip() else ""
            request = StoredRequest(reference=reference_id, text=text and Query(text=text).text)
        except SttError:
            self.submit_request(StoredRequest())
            raise
        if request == self.stored_request.base:
            request = self.stored_request
        elif request.reference == self.stored_request.reference:  # a corrected subject still holds for a new text
            request = request.with_changes(subject=self.stored_request.subject)
        self.submit_request(request)

    def submit_request(self, request: StoredRequest) -> None:
        with self.store.transaction() as state:
            state.history.append(self.stored_request, request)
        self._show_request(request, 0)

    def correct_request(self, request: StoredRequest, **corrections: str | None) -> None:
        """Submit `request` with another subject, positive text or negative text. Pending feedback stays pending."""
        corrected = request.with_changes(**corrections)
        with self.store.transaction() as state:
            feedback = dict(state.history.get_feedback(request))
            state.history.append(corrected)
            state.history.get_feedback(corrected).clear()
            state.history.get_feedback(corrected).update(feedback)
        self.submit_request(corrected)

    def restore_request(self, request: StoredRequest) -> None:
        """Show a request of the history at the page where it was left."""
        if request in self.state.history.requests:
            self._show_request(request, self._page_indices.get(request, 0))
        else:
            self.submit_request(request)

    def make_request(self, stored: StoredRequest) -> Request:
        def get_existing_files(file_ids: Sequence[str]) -> tuple[Item, ...]:
            return tuple(map(self.directory.get_file, filter(self.directory.has_file, file_ids)))

        return Request(
            texts=(stored.text,) if stored.text else (),
            references=(self.directory.get_file(stored.reference),) if stored.reference else (),
            subject=stored.subject,
            positive_text=stored.positive_text,
            negative_text=stored.negative_text,
            like=get_existing_files(stored.like),
            unlike=get_existing_files(stored.unlike),
        )

    def _show_request(self, request: StoredRequest, page_index: int) -> None:
        is_refinement = request.base == self.stored_request.base
        self._page_indices[self.stored_request] = self.page_index
        self.stored_request, self.request = request, self.make_request(request)
        self._rank_all_panels(page_index, keep_results=is_refinement)

    # Controls

    def set_page(self, page_index: int) -> None:
        self.page_index, start = page_index, page_index * self.page_size
        for panel in self.active_panels:
            # The hits just before and after the page are needed too, for the arrows of the viewer.
            if panel.status or (panel.result and not panel.result.covers_range(start - 1, start + self.page_size + 1)):
                self._rank_panel(panel)

    def select_method(self, panel: Panel, name: str) -> None:
        if method := self.methods.get(name):
            self.directory.get_requirements(method)  # which raises if its model is missing, before anything changes
        panel.selected_method = method
        requirements, job = self.directory.get_index_requirements(*self.selected_methods), self.job
        is_busy = job.is_running and not job.is_stopped
        is_covered = combine_requirements(requirements, job.requirements) == job.requirements
        if not is_covered or (is_busy and requirements != job.requirements):
            self.start_indexing(is_busy and job.all_views)
        self._rank_all_panels(keep_results=True)

    def set_parameter(self, panel: Panel, name: str, value: str) -> None:
        """An empty `value` restores the default. An invalid one changes nothing."""
        if method := panel.active_method:
            previous = panel.overrides[method.name]
            panel.overrides[method.name] = {key: new for key, new in (previous | {name: value}).items() if new != ""}
            try:
                panel.configure(method, self.directory.settings, len(self.captions), self.directory.view_count)
            except SttError:
                panel.overrides[method.name] = previous
                raise
            self.set_page(0)
            self._rank_panel(panel)

    def set_captions(self, request: StoredRequest, text: str) -> None:
        """Use the lines of `text` in place of the MLLM's captions. An empty `text` restores those."""
        captions = [Query(text=line.strip()).text for line in text.splitlines() if line.strip()]
        if len(captions) > MAX_CAPTIONS:
            raise SttError(f"There are {len(captions)} captions. Keep {MAX_CAPTIONS} or fewer.")
        with self.store.transaction() as state:
            state.get_annotations(request, create=True).captions = captions
        for panel in self.panels:
            for overrides in panel.overrides.values():
                overrides.pop("K captions", None)
            if panel.active_method and self._needs_captions(panel.active_method):
                self._rank_panel(panel)

    # Ranking

    def resolve_method(self, method: Method, request: Request) -> Method:
        """`method`, or the default method if `request` lacks the text or the reference that `method` needs."""
        # With no reference, verify replaces its first stage instead.
        needs_reference = self.directory.get_requirements(method).reference and method is not METHODS["verify"]
        if request.texts and (request.references or not needs_reference):
            return method
        return select_default_method(request, self.directory.gallery.items, self.directory.models)[0]

    def _needs_captions(self, method: Method) -> bool:
        return bool(self.request.references) and self.directory.get_requirements(method).target_captions

    def load_captions(self, request: StoredRequest) -> list[str]:
        """The edited captions, or else the MLLM's, which may take minutes."""
        sampled, directory = self._sampled_captions, self.directory  # `open_directory` replaces both
        if not (self.state.get_annotations(request).captions or request.base in sampled):
            query = make_query(self.make_request(request))
            with self._sampling_lock:
                [sampled[request.base]] = directory.models.querying.captions("target", [query], directory.settings.k)
        return self.state.get_annotations(request).captions or sampled[request.base]

    def _rank_all_panels(self, page_index: int = 0, keep_results: bool = False) -> None:
        """With `keep_results`, a panel whose method stays the same shows its last results until the new ones come."""
        methods = [
            self.resolve_method(panel.selected_method, self.request) if panel.selected_method and self.request else None
            for panel in self.panels
        ]
        if methods[0] is methods[1] and any(panel.selected_method is not methods[0] for panel in self.panels):
            methods[1] = None
        self.page_index = page_index
        for panel, method in zip(self.panels, methods, strict=True):
            if not keep_results or method is not panel.active_method:
                panel.active_method, panel.result, panel.caption_comparison = method, None, None
        for panel in self.panels:
            self._rank_panel(panel)

    def _rank_panel(self, panel: Panel) -> None:
        token, method = object(), panel.active_method
        panel.task_token, panel.error, panel.status = token, "", ""
        if not (method and self.directory.get_snapshot(method)):
            return
        panel.status = self._describe_ranking(method)
        stored_request, request, directory = self.stored_request, self.request, self.directory
        needs_captions, start = self._needs_captions(method), self.page_index * self.page_size

        def update_panel(**fields: Any) -> None:
            with self.lock:
                if panel.task_token is token:
                    vars(panel).update(fields)
                    self.on_change()

        def compute_result() -> None:
            captions = []
            if needs_captions:
                captions = self.load_captions(stored_request)
                update_panel(status=self._describe_ranking(method))
            result = panel.rank_request(method, request, directory, captions, start)
            self._completed_methods.add(method.name)
            if len(result.hits.subjects) > 1:  # after a correction there is one, and the others are still offered
                self._candidate_subjects[stored_request.base] = list(result.hits.subjects)
            if not captions and any(row.prompt == "target" for row in result.usage.captions.values()):
                self._record_requirements(directory, method, Requirements(target_captions=True))
            if self._get_caption_methods()[:1] == [method]:
                update_panel(result=result, status="Comparing words with meaning…")
                update_panel(caption_comparison=self._compare_caption_methods(result))
            update_panel(result=result, status="")

        def run_task() -> None:
            with panel.locks[method.name]:
                try:
                    if panel.task_token is token:
                        compute_result()
                except Exception as error:  # the other panel is unaffected
                    if isinstance(error, NoReferenceError):
                        self._record_requirements(directory, method, Requirements(reference_embedding=True))
                    update_panel(result=None, status="", error=format_error(error))

        self.start_thread(run_task)

    def _record_requirements(self, directory: Directory, method: Method, requirements: Requirements) -> None:
        """Record that `method` read something that it did not declare, and rank again if that is new."""
        with self.lock:
            known = directory.get_requirements(method)
            if (combined := combine_requirements(known, requirements)) != known:
                directory.observed_requirements[method.name] = combined
                self._rank_all_panels(self.page_index, keep_results=True)
                self.on_change()

    def _describe_ranking(self, method: Method) -> str:
        if self._needs_captions(method) and not self.captions:
            return f"The MLLM is writing captions. {_MLLM_DELAY}"
        if self.directory.get_requirements(method).prompts:
            return f"Asking the MLLM. {_MLLM_DELAY}"
        if method.name not in self._completed_methods:
            return f"Ranking… The first search by {method.name} loads its models, and takes longer."
        return "Ranking…"

    def _get_caption_methods(self) -> list[Method]:
        return [method for method in self.active_methods if self.directory.get_requirements(method).gallery_captions]

    def _compare_caption_methods(self, result: Result) -> Any:
        """The name of a semantic caption method, and its best items and BM25's, each with its row of ranks."""
        from stt_lib.captions.contrast import words_against_meaning

        uses_t5 = any("t5" in method.setting_names for method in self._get_caption_methods())
        semantic_name, index = "caption-t5" if uses_t5 else "caption-sbert", result.snapshot.loaded_index
        models = index.models.with_settings(result.settings)
        table = words_against_meaning(make_query(result.request), index.items, models, semantic_name, 3)
        return semantic_name, [(index.items[index.columns[str(item_id)]], row) for item_id, row in table.iterrows()]
