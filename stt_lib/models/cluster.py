"""Distribute work over a Ray cluster. Workers only compute: this process receives their results and stores them."""

import logging
import os
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import batched
from typing import Any

import torch

from stt_lib.errors import SttError, summarize_error
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.settings import Settings

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 32  # images or prompts in one call to a worker
_MAX_FAILURES_PER_NODE = 3


def map_on_cluster[A, B](
    function: Callable[[Settings, Hardware, list[A]], B], inputs: Sequence[A], settings: Settings, hardware: Hardware
) -> Iterator[tuple[int, B]]:
    """Apply `function` to batches of `inputs`. Yields each batch's offset and result, in order of completion.

    Every worker uses this process's precision, which is part of the cache keys.
    """
    batch_size = min(settings.batch_size or _MAX_BATCH_SIZE, _MAX_BATCH_SIZE)
    worker_settings = settings.but(ray=None, precision=hardware.precision, encoder_precision=None)
    calls = [(function, worker_settings, os.getcwd(), list(batch)) for batch in batched(inputs, batch_size)]
    for index, result in _connect(str(settings.ray)).map(calls):
        yield index * batch_size, result


def check_model_identity(expected: dict[str, str], actual: dict[str, str]) -> None:
    if expected != actual:
        raise SttError(f"A worker has {actual}, not {expected}. Name the revision, as in owner/model@revision.")


class _Worker:
    """An actor that lives as long as the run, so that its models stay loaded."""

    def __init__(self, thread_count: int) -> None:
        torch.set_num_threads(thread_count)

    def ping(self) -> None: ...

    def call(self, function: Callable[..., Any], settings: Settings, directory: str, batch: list[Any]) -> Any:
        with suppress(OSError):  # for relative paths
            os.chdir(directory)
        try:
            return function(settings, select_hardware(settings.device, settings.precision), batch)
        except (SttError, torch.OutOfMemoryError) as error:
            return SttError(f"On {socket.gethostname()}: {summarize_error(error)}")


class _WorkerPool:
    """Ray's ActorPool drops the call of an actor that dies, and assigns calls to actors that may never start."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._worker_nodes: dict[Any, str] = {}

    def map(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Yield (index, result). A call goes to a worker that has answered a ping, and is requeued if that dies."""
        ray, queue, remaining_count = self._ray, deque(range(len(calls))), len(calls)
        running: dict[Any, tuple[Any, int | None]] = {}  # for each future, its worker and call index; None for a ping
        running |= {worker.ping.remote(): (worker, None) for worker in self._worker_nodes}
        idle_workers: list[Any] = []
        failure_counts: Counter[str] = Counter()
        cause = "no node offers a CPU"
        while remaining_count:
            running |= {worker.ping.remote(): (worker, None) for worker in self._start_workers(failure_counts)}
            while idle_workers and queue:
                worker, next_index = idle_workers.pop(), queue.popleft()
                running[worker.call.remote(*calls[next_index])] = worker, next_index
            if not running:
                raise SttError(f"The Ray cluster has no worker left ({cause}). Finished work is kept; run again.")
            for future in ray.wait(list(running), timeout=5)[0]:
                worker, index = running.pop(future)
                try:
                    result = ray.get(future)
                except ray.exceptions.RayTaskError as error:
                    raise SttError(f"A Ray worker failed: {summarize_error(error.cause)}") from error
                except ray.exceptions.RayError as error:
                    cause = summarize_error(error)
                    log.warning("A Ray worker was lost, and another takes its batch: %s", cause)
                    failure_counts[self._worker_nodes.pop(worker)] += 1
                    ray.kill(worker)
                    if index is not None:
                        queue.append(index)
                    continue
                idle_workers.append(worker)
                if isinstance(result, SttError):
                    raise result
                if index is not None:
                    remaining_count -= 1
                    yield index, result

    def _start_workers(self, failure_counts: Counter[str]) -> list[Any]:
        """Start the missing workers: one for each GPU, or one on a node with none. Nodes may join at any time."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        started, worker_counts = [], Counter(self._worker_nodes.values())
        for node in self._ray.nodes():
            node_id = node["NodeID"]
            cpu_count, gpu_count = (int(node["Resources"].get(resource, 0)) for resource in ("CPU", "GPU"))
            if not node["Alive"] or not cpu_count or failure_counts[node_id] >= _MAX_FAILURES_PER_NODE:
                continue
            target_count = max(gpu_count, 1)
            for _ in range(target_count - worker_counts[node_id]):
                affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
                resources = {"num_cpus": cpu_count // target_count, "num_gpus": min(gpu_count, 1)}
                actor_class = self._ray.remote(**resources, scheduling_strategy=affinity)(_Worker)
                started.append(actor_class.remote(max(1, resources["num_cpus"])))
                self._worker_nodes[started[-1]] = node_id
        return started


@cache
def _connect(address: str) -> _WorkerPool:
    try:
        import ray
    except ImportError:
        raise SttError("The setting ray needs Ray. Install this package with its extra, as in `.[ray]`.") from None
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()  # Ray itself would retry for minutes
        ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        advice = "Start it as the manual's page on clusters shows."  # a bare `ray start` contacts other addresses
        raise SttError(f"Cannot join Ray at {address}: {summarize_error(error)}. {advice}") from None
    return _WorkerPool(ray)
