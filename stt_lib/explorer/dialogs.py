"""The modal dialogs: a result at full size, and the explanation of its score."""

from dataclasses import dataclass, field

from PIL import Image, ImageDraw

from stt_lib.explorer.panels import Result
from stt_lib.explorer.playback import SEGMENT_SECONDS, Segment, transcode_segment
from stt_lib.media.images import encode_data_url, load_image
from stt_lib.media.parts import Part, get_parent_file
from stt_lib.methods.data import Data
from stt_lib.methods.explain import explain_match
from stt_lib.report.pictures import overlay
from stt_lib.searching.execution import apply_corrections
from stt_lib.searching.hits import Hit
from stt_lib.types import Item

_MAX_VIEWER_SIDE = 8192
_MAX_FIGURE_SIDE = 560
_JPEG_QUALITY = 80
_OUTLINE_COLOUR = "#de8f05"


@dataclass
class Dialog:
    """It opens at once, and a thread fills it."""

    title: str
    name: str
    is_viewer: bool = False
    panel_index: int | None = None
    rank: int = 0
    """The rank in that panel of the hit that a viewer shows."""
    text: str = "Loading…"
    terms: dict[str, float] = field(default_factory=dict)
    figures: dict[str, str] = field(default_factory=dict)
    """Data URLs, by title."""
    image_url: str = ""
    segment: Segment | None = None


def fill_viewer(dialog: Dialog, item: Item, start: float | None) -> None:
    """Show the whole file. A clip plays from `start` seconds, or else from the scene that matched."""
    location = f" The match: {item.where}." if isinstance(item, Part) else ""
    span = item.span if isinstance(item, Part) else None
    if item.is_clip:
        if start is None:
            start = span[0] if span else 0
        segment = transcode_segment(item.path, start)
        minutes, seconds = divmod(int(start), 60)
        text = f"Up to {SEGMENT_SECONDS} seconds, from {minutes}:{seconds:02}." if start or segment.next_start else ""
        dialog.segment, dialog.text = segment, text + location
    else:
        is_tile = isinstance(item, Part) and item.area  # a tile is shown in its image, and a frame or a page alone
        image = load_image(get_parent_file(item) if is_tile else item, _MAX_VIEWER_SIDE)
        text = f"{image.width:,} × {image.height:,} pixels. Click the image to see it pixel for pixel."
        dialog.image_url, dialog.text = encode_data_url(image, _JPEG_QUALITY), text + location


def fill_explanation(dialog: Dialog, result: Result, hit: Hit) -> None:
    text, figures = explain_hit(result, hit)
    dialog.figures = {title: encode_data_url(image, _JPEG_QUALITY) for title, image in figures.items()}
    dialog.text, dialog.terms = text, dict(hit.terms)


def explain_hit(result: Result, hit: Hit) -> tuple[str, dict[str, Image.Image]]:
    """Why `hit` has its score: a summary, and figures by title."""
    request, (gallery, index, _) = result.request, result.snapshot
    image = load_image(hit.item, _MAX_FIGURE_SIDE)
    view_noun, item_noun, suffix = ("frame", "clip", ", middle frame") if hit.item.is_clip else ("crop", "image", "")
    summary, figures = "", {f"The {item_noun}{suffix}": image}
    if request.like or request.unlike:
        summary = f"With your feedback it scores {hit.score:.3f}, which is the sum of the terms below. "
    if not result.hits.query:
        return summary, figures
    file_id, _ = gallery.find_group(hit.item, index.models.file_metadata)  # the hit may be a duplicate of that file
    parts = [gallery.items[column] for column in gallery.columns[file_id]]
    item = next((part for part in parts if _get_fragment(part) == _get_fragment(hit.item)), parts[0])
    method, settings = apply_corrections(request, result.method, result.settings)
    explanation = explain_match(method, Data([result.hits.query], index, settings, result.captions), item)
    if match := explanation.match:
        view_index, outlined = match.best[1], match.picture.copy()
        box = match.views[view_index].box
        ImageDraw.Draw(outlined).rectangle(box, outline=_OUTLINE_COLOUR, width=max(2, max(outlined.size) // 80))
        view_name = f"view {view_index}" if view_index else f"the whole {item_noun}"
        figures = {f"Best {view_noun}: {view_name}": outlined, f"That {view_noun}": match.picture.crop(box)}
    if explanation.heat_map is not None:
        figures[f"Heat map{suffix}"] = overlay(image, explanation.heat_map, float(explanation.heat_map.max()))
    for figure in figures.values():
        figure.thumbnail((_MAX_FIGURE_SIDE, _MAX_FIGURE_SIDE))
    return f"{summary}Without it: {explanation.summary}" if summary else explanation.summary, figures


def _get_fragment(item: Item) -> str:
    return item.fragment if isinstance(item, Part) else ""
