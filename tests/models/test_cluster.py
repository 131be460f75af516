"""A real Ray cluster on 127.0.0.1: a head with no CPUs, and two workers."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from stt_lib import configure
from stt_lib.errors import SttError
from stt_lib.inference.models import Models
from stt_lib.models import cluster
from stt_lib.storage.store import Cache
from stt_lib.support.usage import record_usage
from stt_lib.types import Query
from tests.servers import find_free_port

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_AUTH_MODE": "token",
}


def list_process_tree(node):
    return [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def nodes():
    """The address, and each node's raylet, which is the parent of its workers."""
    with tempfile.TemporaryDirectory(prefix="ray") as home_directory, pytest.MonkeyPatch.context() as patch:
        # Without this file, a head node asks the clouds' metadata addresses where it runs, even with reporting off.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": home_directory, "RAY_TMPDIR": home_directory, "RAY_AUTH_TOKEN": secrets.token_hex()}
        for name, value in (RAY_ENVIRONMENT | variables).items():
            patch.setenv(name, value)
        ray, cluster_utils = pytest.importorskip("ray"), pytest.importorskip("ray.cluster_utils")
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": health_check_config}
        ray_cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
        try:
            worker_nodes = [ray_cluster.add_node(num_cpus=1) for _ in range(2)]
            yield ray_cluster.address, [node.all_processes["raylet"][0].process for node in worker_nodes]
        finally:
            ray.shutdown()
            ray_cluster.shutdown()


@pytest.fixture
def model_pair(nodes, settings, tmp_path):
    """Models that run on the cluster and in this process, each with its own cache."""
    cpu_settings = settings.but(batch_size=1, device="cpu")
    return Models(cpu_settings.but(ray=nodes[0])), Models(cpu_settings, Cache(tmp_path / "local-cache"))


def list_workers(node):
    return [process for process in list_process_tree(node) if " ".join(process.cmdline()).startswith("ray::_Worker")]


def test_results_match_one_process_and_are_cached(nodes, model_pair, settings, items):
    (remote, local), queries = model_pair, [Query(text=f"text {item.id}", reference=item) for item in items]
    torch.testing.assert_close(
        remote.features.embed_views(items, 4), local.features.embed_views(items, 4), atol=2e-3, rtol=0
    )
    torch.testing.assert_close(
        remote.features.embed_regions(items), local.features.embed_regions(items), atol=2e-3, rtol=0
    )
    worker_pids = [process.pid for node in nodes[1] for process in list_workers(node)]
    assert remote.querying.captions("target", queries, 3) == local.querying.captions("target", queries, 3)
    probabilities = (models.querying.choose("target", "AB", image=items, text=["x"] * 8) for models in model_pair)
    torch.testing.assert_close(*map(torch.tensor, probabilities), atol=1e-4, rtol=0)
    assert len(worker_pids) == 2 and worker_pids == [process.pid for node in nodes[1] for process in list_workers(node)]
    cached_models = Models(settings.but(device="cpu"))
    with record_usage() as usage:
        cached_models.features.embed_views(items, 4)
        cached_models.querying.captions("target", queries, 3)
    assert not {"views embedded", "captions generated"} & set(usage.counts)
    listening_addresses = {
        connection.laddr.ip
        for node in nodes[1]
        for process in list_process_tree(node)
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening_addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_a_workers_error_arrives_as_a_message(model_pair, items):
    steps = model_pair[0].features.index_views(items, 2)
    items[3].path.write_bytes(b"not an image")
    with pytest.raises(SttError, match="3.png"):
        list(steps)


@pytest.mark.parametrize("select_processes", [list_workers, list_process_tree])
def test_killing_a_worker_or_its_whole_node_loses_nothing(nodes, model_pair, items, select_processes, caplog):
    remote, local = model_pair
    remote.features.embed_views(items, 1)
    pool = cluster._connect(nodes[0])
    pool._ray.get([worker.ping.remote() for worker in pool._worker_nodes])  # so that both workers get a batch
    with record_usage() as usage:
        for step, _ in enumerate(remote.features.index_views(items, 50)):
            if step == 2:
                killed = select_processes(nodes[1][0])
                kill_processes(killed)
    assert killed and "worker was lost" in caplog.text
    assert usage.counts["views embedded"] == 49 * len(items)  # the first view was already cached
    torch.testing.assert_close(
        remote.features.embed_views(items, 50), local.features.embed_views(items, 50), atol=2e-3, rtol=0
    )


def test_a_bad_address_is_refused_at_once(nodes, settings, items):
    with pytest.raises(SttError, match="HOST:PORT"):
        configure(ray="local")
    with pytest.raises(SttError, match="Cannot join Ray"):
        Models(settings.but(ray=f"127.0.0.1:{find_free_port()}")).features.embed_views(items, 1)
