"""The explorer's public class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import HTML, display

from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError, escape_controls
from stt_lib.explorer.actions import Actions
from stt_lib.explorer.dialogs import explain_hit
from stt_lib.explorer.page import Page
from stt_lib.explorer.session import Session
from stt_lib.media.directories import describe_media
from stt_lib.media.parts import get_parent_file
from stt_lib.methods.registry import MethodSpec
from stt_lib.report import pictures, prose
from stt_lib.searching.hits import Hits
from stt_lib.types import Item, Ranking


class Explorer:
    """Search a directory by reference and modification text. Leave it as the last line of a cell to show it.

    `folder` defaults to the sample. `methods` are one or two names or functions, by default compose and stt. Any other
    keyword is a setting, such as `k=10`, or an argument of your own method.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        reference: str | Path | None = "",
        text: str | None = "",
        methods: MethodSpec | Sequence[MethodSpec] | None = None,
        preset: str = "laptop",
        **settings: Any,
    ) -> None:
        specs = [methods] if isinstance(methods, str) or callable(methods) else list(methods or ())
        media = describe_media([Item("", Path(reference))]) if reference else ""
        self._session = Session(folder or sample.get_sample_directory(), media, specs, preset, settings)
        self._page = Page(self._session)
        self._actions = Actions(self._page)
        with self._session.lock:
            self._session.start_indexing()
            self._actions.handle_message({"action": "search", "reference": str(reference or ""), "text": text or ""})

    def results(self, wait: bool = True) -> dict[str, list[str]]:
        """The names on the page, by method, best first. With `wait`, this blocks the kernel until all work is done."""
        session, names = self._session, {}
        if wait:
            session.wait_until_idle()
        with session.lock:
            for panel in session.panels:
                if panel.selected_method:
                    hits = session.get_page_hits(panel if panel.active_method else session.panels[0])
                    names[panel.selected_method.name] = [get_parent_file(hit.item).id for _, hit in hits]
        return names

    def provenance(self) -> HTML:
        """The checkpoints and the commit behind the results."""
        directory = self._session.directory
        data = f"{len(directory.searched_files):,} files in the directory {escape_controls(directory.path.name)}"
        identities = [directory.models.features.encoder.get_identity()]
        if any(directory.get_requirements(method).mllm for method in self._session.selected_methods):
            identities.append(directory.models.querying.mllm.get_identity())
        return prose.show_provenance([data], identities, directory.models.hardware)

    def _ipython_display_(self) -> None:
        # An interactive front end accepts input. papermill and nbval do not.
        kernel = getattr(get_ipython(), "kernel", None)
        if kernel and kernel.get_parent().get("content", {}).get("allow_stdin"):
            display(self._page.get_widget(self._actions.handle_message))
        else:
            display(*self._render_static_outputs())

    def _render_static_outputs(self) -> list[object]:
        """What the page would show, as outputs that need no kernel."""
        session = self._session
        session.wait_until_idle()
        if self._page.error:
            raise SttError(self._page.error)
        status = escape_controls(session.directory.describe_index())
        outputs: list[object] = [prose.say("**A static view.** Run this in JupyterLab for the controls.", status)]
        results = [panel.result for panel in session.panels if panel.result and panel.result.hits]
        if results and (query := results[0].hits.query):
            if session.captions:
                outputs.append(prose.preformatted("\n".join(["The captions of the target:", *session.captions])))
            rankings = {result.method.name: _convert_to_ranking(result.hits) for result in results}
            outputs.append(
                pictures.results(query, rankings, list({hit.item for result in results for hit in result.hits}))
            )
            method_name, best_hit = results[0].method.name, results[0].hits[0]
            summary, figures = explain_hit(results[0], best_hit)
            outputs.append(prose.say(escape_controls(f"Why {best_hit.item.id} leads by {method_name}. {summary}")))
            outputs.append(pictures.sheet(list(figures.values()), list(figures), columns=len(figures), size=2.2))
        if any(panel.caption_comparison for panel in session.panels):
            outputs.append(HTML(self._page.sections["comparison"]))
        return outputs


def _convert_to_ranking(hits: Hits) -> Ranking:
    return Ranking(tuple(hit.item.id for hit in hits), tuple(hit.score for hit in hits))
