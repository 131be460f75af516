"""Results as thumbnails in HTML: in a notebook, or as a contact sheet that needs no other file."""

import html
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from PIL import Image

from stt_lib.errors import SttError, escape_controls, format_names
from stt_lib.media.images import UnreadableError, encode_data_url, make_preview
from stt_lib.media.parts import get_parent_file
from stt_lib.support.files import make_folder, write_atomically
from stt_lib.types import Item

if TYPE_CHECKING:
    from stt_lib.searching.hits import Hits

_HEADER = '<!doctype html><meta charset="utf-8"><meta name="generator" content="stt search">'
_THUMBNAIL_SIDE, _JPEG_QUALITY = 280, 80


def load_thumbnails(items: Sequence[Item]) -> list[str]:
    """A data URL for each item. A grey tile replaces an image that can no longer be read."""

    def load_thumbnail(item: Item) -> str:
        try:
            return encode_data_url(make_preview(item, _THUMBNAIL_SIDE), _JPEG_QUALITY)
        except UnreadableError:
            return encode_data_url(Image.new("RGB", (4, 3), "grey"), _JPEG_QUALITY)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(load_thumbnail, items))


def render_grid(hits: Hits, count: int, link_root: Path | None = None) -> str:
    """The first `count` hits, under the parsed query and the warnings.

    Pages get shared, so files are named relative to the gallery, and only those below `link_root` are linked. The
    styles are inline, since a notebook drops a style sheet.
    """
    cells, thumbnails = [], load_thumbnails([hit.item for hit in hits[:count]])
    for rank, (hit, thumbnail) in enumerate(zip(hits[:count], thumbnails, strict=True), 1):
        path, file_id = Path(os.path.abspath(hit.item.path)), get_parent_file(hit.item).id
        image = (
            f'<img src="{thumbnail}" alt="" title="{_escape_html(file_id)}" '
            'style="width:170px;height:130px;object-fit:contain;background:#8882">'
        )
        if link_root and path.is_relative_to(link_root):
            image = f'<a href="{quote(os.fsencode(path.relative_to(link_root).as_posix()))}">{image}</a>'
        gallery = hit.item.path.parents[file_id.count("/")]
        copies = format_names([os.path.relpath(copy, gallery) for copy in hit.copies], 3)
        lines = [path.name, hit.where, f"score {hit.score:.3f}", f"Also: {copies}" if copies else ""]
        cells.append(
            '<div style="display:inline-block;vertical-align:top;width:170px;margin:4px;font-size:12px">'
            f"{image}<br><b>{rank}.</b> {'<br>'.join(map(_escape_html, filter(None, lines)))}</div>"
        )
    header = "".join(f"<p>{_escape_html(note)}</p>" for note in (hits.describe_parsing(), *hits.warnings) if note)
    return f'<div class="mathjax_ignore" style="overflow-wrap:anywhere">{header}{"".join(cells) or "No results."}</div>'


def check_sheet_path(file_name: str) -> Path:
    """The path for a contact sheet. The only file that may be replaced is an earlier sheet."""
    path = Path(os.path.expanduser(file_name))
    if path.suffix.lower() not in (".html", ".htm"):
        raise SttError(f"A contact sheet is a web page. Give a name that ends in .html, not {file_name}.")
    make_folder(path.parent)
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_HEADER.encode())):
        raise SttError(f"{path} exists, and is not a contact sheet. Choose another name, so that it is not lost.")
    return path


def write_contact_sheet(path: Path, title: str, hits: Hits, gallery: str) -> None:
    directory, gallery_path = Path(os.path.abspath(path)).parent, Path(os.path.abspath(os.path.expanduser(gallery)))
    # From above the gallery's parent, a link would reveal the directories between, such as a user's name.
    body = render_grid(hits, len(hits), directory if directory.is_relative_to(gallery_path.parent) else None)
    style, heading = "<style>:root{color-scheme:light dark;font-family:sans-serif}</style>", _escape_html(title)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f"{_HEADER}<title>{heading}</title>{style}<h3>{heading}</h3>{body}", "utf-8")


def _escape_html(value: object) -> str:
    return html.escape(escape_controls(value))
