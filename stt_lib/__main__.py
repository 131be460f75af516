from stt_lib.cli import run_process

raise SystemExit(run_process())
