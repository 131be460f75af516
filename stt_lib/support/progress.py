"""Progress bars on standard error."""

import sys
import threading
import time
from collections.abc import Iterable

from tqdm import tqdm


class _ProgressBar(tqdm):
    """Its clock starts at the first update, so that loading a model does not distort the estimated rate."""

    n: float

    def update(self, n: float | None = 1) -> bool | None:
        if self.n or self.disable or not n:
            return super().update(n)
        self.n = self.initial = self.last_print_n = n
        self.start_t = self.last_print_t = time.time()
        return None


_ProgressBar.set_lock(threading.RLock())  # tqdm's own lock would start a resource tracker process


def make_progress_bar(label: str, total: int, unit: str) -> tqdm:
    """A bar that appears only after three seconds."""
    if threading.current_thread().daemon:  # in a notebook, background work would draw under another cell
        return _ProgressBar(disable=True)
    interval = 0.2 if sys.stderr.isatty() else 5
    return _ProgressBar(
        desc=label, total=total, unit=f" {unit}", delay=3, mininterval=interval, leave=False, smoothing=0.05
    )


def run_with_progress(steps: Iterable[tuple[int, int]], label: str, unit: str) -> None:
    """Exhaust `steps`, which yields (completed, total), and show its progress."""
    with make_progress_bar(label, 0, unit) as bar:
        for completed, total in steps:
            bar.total = total
            bar.update(completed - bar.n)
