"""Options that the commands share. A command imports the library inside its function, so that `--help` is fast."""

import json
from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from typing import Any

from stt_lib.errors import SttError
from stt_lib.settings import PRESETS, Settings

Subparsers = _SubParsersAction
BENCHMARK_HELP = (
    "a name such as circo/val, a table, or a directory or Hugging Face data set in MTEB's or M-BEIR's layout"
)


def add_command(subparsers: Subparsers, name: str, command: Callable[[Namespace], int | None]) -> ArgumentParser:
    # No abbreviations: a flag added later would break a script that used one.
    parser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
    parser.set_defaults(command=command)
    return parser


def add_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--preset", default="laptop", metavar="P", help=f"{', '.join(PRESETS)} (default: laptop)")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting, such as alpha=0.6")


def add_data_root(parser: ArgumentParser) -> None:
    parser.add_argument("--data-root", metavar="DIR", help="default: $STT_DATA, or else ./data")


def add_data_options(parser: ArgumentParser, gallery_help: str) -> None:
    add_data_root(parser)
    parser.add_argument("--gallery", metavar="DIR", help=gallery_help)
    parser.add_argument("--column", action="append", metavar="ROLE=NAME", help="a table's own name for a column")


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what the run needs; load and write nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run: print it as JSON")


def read_settings(options: Namespace) -> Settings:
    from stt_lib.methods.registry import configure

    return configure(options.preset, **read_changes(options))


def read_changes(options: Namespace) -> dict[str, str]:
    assignments = [assignment.partition("=") for assignment in options.set]
    for name, separator, _ in assignments:
        if not separator:
            raise SttError(f"--set takes NAME=VALUE, such as alpha=0.6, not {name!r}.")
    return {name: value.strip() for name, _, value in assignments}


def read_data_options(options: Namespace) -> dict[str, Any]:
    return {"data_root": options.data_root, "gallery": options.gallery, "columns": options.column}


def is_dry_run(options: Namespace) -> bool:
    if options.json and not options.dry_run:
        raise SttError("--json requires --dry-run.")
    return options.dry_run


def print_dry_runs(reports: list[Any], options: Namespace, as_list: bool = False) -> int:
    """Print each `DryRunReport`, and return the exit status."""
    content = [report.to_json() for report in reports]
    print(json.dumps(content if as_list else content[0], indent=2) if options.json else "\n\n".join(map(str, reports)))
    return int(any(report.problems for report in reports))
