"""Load a transformers model completely or not at all, and release it when another replaces it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

from stt_lib.models.checkpoints import TRANSFORMERS, Checkpoint, resolve_checkpoint, wrap_loading_errors
from stt_lib.models.hardware import Hardware

_loading_lock = threading.RLock()  # transformers changes torch's default dtype while it loads


class PretrainedModel:
    """A model in the transformers format. Construction is cheap, and weights load on first use."""

    format = TRANSFORMERS
    supports_int8 = False

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.checkpoint = resolve_checkpoint(name, self.format)
        self.hardware = hardware if self.supports_int8 else hardware.unquantized

    def get_identity(self) -> dict[str, str]:
        return self.checkpoint.get_identity() | {"precision": self.hardware.precision}

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint]

    def load_component(self, class_name: str, **options: Any) -> Any:
        """Return `transformers.CLASS_NAME.from_pretrained(checkpoint, **options)`."""
        directory = str(self.checkpoint.fetch())
        with guard_loading(self.checkpoint.name):
            component_class = getattr(import_module("transformers"), class_name)
            return component_class.from_pretrained(directory, local_files_only=True, **options)


class TransformersModel(PretrainedModel):
    """A model that transformers runs. A subclass names that library's classes for the model and its processor."""

    model_class_name: str
    processor_class_name = "AutoProcessor"

    def load(self) -> None:
        _ = self.processor, self.model

    @cached_property
    def processor(self) -> Any:
        return self.load_component(self.processor_class_name)

    @cached_property
    def model(self) -> Any:
        return self.load_weights()

    def load_weights(self) -> Any:
        """Load the model onto its device. Missing weights are an error, where transformers would initialize them."""
        model, report = self.load_component(self.model_class_name, dtype=self.hardware.dtype, output_loading_info=True)
        with guard_loading(self.checkpoint.name):
            if missing_keys := report["missing_keys"]:
                raise ValueError(f"it lacks {len(missing_keys)} weights, such as {min(missing_keys)}")
            return move_to_device(model, self.hardware)


def move_to_device(model: Any, hardware: Hardware) -> Any:
    if not hardware.on_cpu:
        gc.collect()  # a replaced model may remain in a reference cycle, and a full GPU does not trigger a collection
    return model.to(hardware.device).eval()


@contextmanager
def guard_loading(name: str) -> Iterator[None]:
    """Load one model at a time, without the logs and progress bars of transformers, and wrap any error."""
    from transformers.utils import logging

    with _loading_lock, wrap_loading_errors(name):
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            logging.set_tqdm_hook(hook)


class LatestModelCache[M]:
    """Caches the last model that `factory` created. A change of model, or of its files, releases it."""

    def __init__(self, factory: Callable[..., M]) -> None:
        self._factory = factory
        self._entry: tuple[object, M] | None = None

    def __call__(self, name: str, *args: Any) -> M:
        model: Any = self._factory(name, *args)
        options = [getattr(model, attribute, None) for attribute in ("targetpad", "checkpoint", "trust_remote_code")]
        key = name, model.hardware, model.get_identity(), options
        if not self._entry or self._entry[0] != key:
            self._entry = key, model
        return self._entry[1]

    def cache_clear(self) -> None:
        self._entry = None
