"""Multimodal language models (MLLMs): in this process, on a Ray cluster or behind a server."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from stt_lib.models.checkpoints import resolve_checkpoint
from stt_lib.models.cluster import check_model_identity, map_on_cluster
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import LatestModelCache
from stt_lib.models.mllms.base import Answer, Choice, Mllm, Prompt, Request
from stt_lib.models.mllms.blip import Blip
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.models.mllms.server import SERVER_PREFIX, ServerMllm
from stt_lib.querying import Sampling
from stt_lib.settings import Settings


@LatestModelCache
def _get_local_mllm(name: str, hardware: Hardware) -> Mllm:
    mllm_class = Blip if resolve_checkpoint(name).model_type == "blip" else LocalMllm
    return mllm_class(name, hardware)


def get_mllm(settings: Settings, hardware: Hardware) -> Mllm:
    if settings.base_url or settings.mllm.startswith(SERVER_PREFIX):
        return ServerMllm(settings)
    local_mllm = _get_local_mllm(settings.mllm, hardware)
    return RemoteMllm(local_mllm, settings, hardware) if settings.ray else local_mllm


class RemoteMllm(Mllm):
    """A local MLLM that the workers of a Ray cluster run."""

    def __init__(self, local_mllm: Mllm, settings: Settings, hardware: Hardware) -> None:
        self._local_mllm, self._settings, self._hardware = local_mllm, settings, hardware
        self.reads_prompts = local_mllm.reads_prompts

    def get_identity(self) -> dict[str, str]:
        return self._local_mllm.get_identity()

    def get_seed_identity(self) -> dict[str, str]:
        return self._local_mllm.get_seed_identity()

    def load(self) -> None:
        """Each worker loads the weights with its first batch."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        return self._distribute("generate", requests, sampling)

    def choose(
        self, prompts: Sequence[Prompt], options: Sequence[str], lettered: bool = True
    ) -> Iterator[list[Choice]]:
        return self._distribute("choose", prompts, options, lettered)

    def _distribute(self, method_name: str, inputs: Sequence[Any], *arguments: Any) -> Iterator[list[Any]]:
        function = partial(_run_on_worker, self.get_identity(), method_name, arguments)
        for offset, results in map_on_cluster(function, inputs, self._settings, self._hardware):
            yield [result._replace(request=offset + result.request) for result in results]


def _run_on_worker(
    identity: dict[str, str], method_name: str, arguments: tuple, settings: Settings, hardware: Hardware, inputs: list
) -> list:
    mllm = get_mllm(settings, hardware)
    check_model_identity(identity, mllm.get_identity())
    return [result for batch in getattr(mllm, method_name)(inputs, *arguments) for result in batch]
