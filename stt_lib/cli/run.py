"""`stt run`."""

from argparse import Namespace

from stt_lib.cli import options as shared
from stt_lib.errors import SttError


def add_commands(subparsers: shared.Subparsers) -> None:
    parser = shared.add_command(subparsers, "run", run_notebooks)
    parser.add_argument("notebook", metavar="NOTEBOOK|all", help="a name such as quickstart, a path, or all")
    parser.add_argument(
        "-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a parameter"
    )
    parser.add_argument("--out", default="runs", metavar="DIR", help="the directory for the results (default: runs)")
    parser.add_argument("--plan", metavar="PLAN", help="for all: quick (the default), full, or FILE.toml:NAME")
    parser.add_argument("--force", action="store_true", help="for all: rerun what is up to date too")
    parser.add_argument("--require-data", action="store_true", help="fail if a notebook had no data to measure")
    shared.add_dry_run(parser)


def run_notebooks(options: Namespace) -> int:
    """Execute a notebook, or a whole plan of them."""
    from stt_lib.cli.workbook.notebooks import find_notebook, read_result_metadata, run_notebook
    from stt_lib.cli.workbook.plans import read_plan, run_plan

    parameters, is_plan = dict(options.parameters), options.notebook == "all"
    if options.plan and not is_plan:
        raise SttError("--plan requires `stt run all`. Omit it to run one notebook.")
    plan = (parameters.pop("plan", None) or options.plan or "quick") if is_plan else ""
    if shared.is_dry_run(options):
        from stt_lib.cli.workbook.dry_run import dry_run_notebook

        steps = read_plan(plan, parameters) if is_plan else [(find_notebook(options.notebook), parameters)]
        reports = [dry_run_notebook(notebook, values, options.out) for notebook, values in steps]
        return shared.print_dry_runs(reports, options, is_plan)
    if is_plan:
        outcomes = run_plan(plan, parameters, options.out, options.force, options.require_data)
        print(outcomes.to_string(index=False))
        return int((outcomes["status"] == "failed").any())
    result_path = run_notebook(find_notebook(options.notebook), parameters, options.out)
    print(f"Executed notebook: {result_path}\nRendered page:     {result_path.with_suffix('.html')}")
    if options.require_data and not read_result_metadata(result_path)["measured"]:
        raise SttError("Nothing was measured, and --require-data makes that a failure.")
    return 0
