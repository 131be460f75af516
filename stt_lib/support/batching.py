"""Split work into batches that fit the device, and across threads."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import batched

import torch

log = logging.getLogger(__name__)

_TASKS_PER_THREAD = 32  # submitted at a time, which bounds the results in memory


def prefetch_map[T, R](function: Callable[[T], R], values: Iterable[T], worker_count: int) -> Iterator[R]:
    """As `map`, on threads that run at most 4 x `worker_count` values ahead of the consumer."""
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for value in values:
            pending.append(pool.submit(function, value))
            while pending and (len(pending) > 4 * worker_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has its own exception type for this. MPS and the CPU raise a plain RuntimeError."""
    has_message = "out of memory" in str(error) or "can't allocate memory" in str(error)
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


@dataclass
class AdaptiveBatchSize:
    """A batch size that halves whenever the device runs out of memory."""

    size: int

    @contextmanager
    def shrink_on_out_of_memory(self) -> Iterator[None]:
        """Suppress an out-of-memory error and halve `size`. The caller loops until its work is done."""
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if self.size == 1:
                raise torch.OutOfMemoryError(str(error)) from error
            self.size //= 2
            log.warning("The device ran out of memory. Continuing with batches of %d.", self.size)

    def map[T, R](self, function: Callable[[Sequence[T]], list[R]], values: Sequence[T]) -> list[R]:
        """Concatenate the results of `function` on batches of `values`."""
        results: list[R] = []
        while len(results) < len(values):
            with self.shrink_on_out_of_memory():
                results += function(values[len(results) : len(results) + self.size])
        return results


def is_worth_parallelizing(task_count: int) -> bool:
    """Return whether `parallel_map` would give each of `task_count` tasks a single thread."""
    thread_count = torch.get_num_threads()
    return 1 < thread_count <= task_count and (task_count % thread_count == 0 or task_count >= 2 * thread_count)


def parallel_map[T, R](function: Callable[[T], R], values: Sequence[T]) -> Iterator[R]:
    """As `map`, with one thread for each value. With too few values, torch parallelizes each call as usual.

    Torch's threads synchronize after every operation, so they all wait for any that another process has preempted.
    """
    if not is_worth_parallelizing(len(values)):
        yield from map(function, values)
        return
    thread_count = torch.get_num_threads()
    for batch in batched(values, _TASKS_PER_THREAD * thread_count):
        yield from _get_thread_pool(thread_count, os.getpid()).map(function, batch)


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a pool in each of whose threads torch is single-threaded. A forked process needs its own."""
    pool, barrier = ThreadPoolExecutor(thread_count), threading.Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        torch.get_num_threads()  # a thread's first call adopts the process's count, so it must come before the change
        torch.set_num_threads(1)
        barrier.wait()

    list(pool.map(initialize_thread, range(thread_count)))
    torch.set_num_threads(thread_count)  # for threads that start later
    return pool
