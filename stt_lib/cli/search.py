"""The command `stt search`."""

import json
import os
import sys
from argparse import Namespace
from codecs import BOM_UTF8
from pathlib import Path

from stt_lib.cli.options import Subparsers, add_command, add_settings, read_changes
from stt_lib.errors import SttError, escape_controls


def add_commands(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "search", search)
    parser.add_argument("gallery", metavar="GALLERY", help="a directory of images or clips")
    parser.add_argument(
        "--text", action="append", help="the modification text, or what to find if there is no reference"
    )
    reference = parser.add_mutually_exclusive_group()
    reference.add_argument("--image", action="append", metavar="FILE", help="a reference image")
    reference.add_argument("--video", action="append", metavar="FILE", help="a reference clip")
    parser.add_argument("--subject", metavar="TEXT", help="what the reference shows, if it was named wrongly")
    parser.add_argument("--positive-text", metavar="TEXT", help="what results must show, if the text was misparsed")
    parser.add_argument("--negative-text", metavar="TEXT", help="what they must not show; '' for nothing")
    parser.add_argument("--like", action="append", metavar="FILE", help="find more like this image")
    parser.add_argument("--unlike", action="append", metavar="FILE", help="find fewer like this image")
    parser.add_argument(
        "--not", action="append", dest="avoid", metavar="TEXT", help="demote the images that match this text"
    )
    parser.add_argument("--files-from", metavar="FILE", help="search only the files listed there; - is standard input")
    parser.add_argument("--method", metavar="M", help="a name or FILE.py:NAME (default: compose, text+not or image)")
    add_settings(parser)
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many results (default: 10)")
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print a JSON list of paths and scores")
    output_format.add_argument("--paths", action="store_true", help="print the paths alone")
    parser.add_argument("-0", "--null", action="store_true", help="print exact paths, each ended by NUL, for xargs -0")
    parser.add_argument("--sheet", metavar="FILE.html", help="also write the results as a page of thumbnails")
    parser.epilog = "--text, --image, --video, --like, --unlike and --not may be repeated, and all count."


def search(options: Namespace) -> None:
    """Search a directory of images or clips."""
    changes = read_changes(options)
    if options.json and options.null:
        raise SttError("--json and --null are two forms of output. Choose one.")
    from stt_lib import searching
    from stt_lib.searching import contact_sheet

    sheet = contact_sheet.check_sheet_path(options.sheet) if options.sheet else None
    names = "gallery text image video subject positive_text negative_text avoid like unlike method top preset".split()
    among = _read_path_list(options.files_from) if options.files_from else None
    hits = searching.search_directory(changes, **{name: getattr(options, name) for name in names}, among=among)
    if parsing := hits.describe_parsing():
        print(escape_controls(parsing), file=sys.stderr)
    if sheet:
        contact_sheet.write_contact_sheet(sheet, _format_title(options), hits, options.gallery)
    if options.json:
        rows = [{"path": hit.path, "score": hit.score} for hit in hits]
        for row, hit in zip(rows, hits, strict=True):
            row |= {name: value for name, value in {"copies": hit.copies, "where": hit.place}.items() if value}
        print(json.dumps(rows, indent=2, default=str))
    elif options.null and not sys.stdout.isatty():
        sys.stdout.buffer.writelines(os.fsencode(hit.path) + b"\0" for hit in hits)
        sys.stdout.buffer.flush()
    elif options.paths or options.null:
        print("".join(f"{escape_controls(hit.path)}\n" for hit in hits), end="")
    else:
        for hit in hits:
            print(f"{hit.score:8.4f}  {escape_controls(hit.path)}")
            if hit.where:
                print(f"{'where':>8}  {hit.where}")
            for copy in hit.copies:
                label = "copy" if copy.suffix.lower() == hit.path.suffix.lower() else "also"
                print(f"{label:>8}  {escape_controls(copy)}")


def _format_title(options: Namespace) -> str:
    """The request, without directories, since a sheet is made to be shared."""
    parts = [Path(path).name for path in options.image or options.video or ()] + (options.text or [])
    parts += [f"not {text}" for text in options.avoid or ()]
    parts += [f"{flag} {Path(path).name}" for flag in ("like", "unlike") for path in getattr(options, flag) or ()]
    return "; ".join(parts)


def _read_path_list(source: str) -> list[str]:
    """Paths one to a line, or ended by NUL as `find -print0` writes them."""
    try:
        content = (sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()).removeprefix(BOM_UTF8)
    except OSError as error:
        raise SttError(f"Cannot read the list {source}: {error.strerror}. Check the path.") from None
    return [os.fsdecode(name) for name in (content.split(b"\0") if b"\0" in content else content.splitlines()) if name]
