"""Identify a model exactly without its weights, and download them when they are needed.

A model always loads from its directory, so a downloaded one makes no request and imports no HTTP client.
"""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import huggingface_hub.constants
from safetensors import SafetensorError, safe_open

from stt_lib.errors import SttError, summarize_error
from stt_lib.support.batching import is_out_of_memory
from stt_lib.support.files import write_atomically

log = logging.getLogger(__name__)

# A timeout above 2**31 milliseconds, a usual way to disable it, overflows poll() in the HTTP client of the hub.
huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 86_400)


@dataclass(frozen=True)
class Format:
    """The files that make up a model. A repository often holds the same weights in several formats."""

    config_name: str
    """The name of the configuration file, or "" if there is none."""
    weight_patterns: tuple[str, ...] = ()
    """The first pattern that matches any file is used."""
    extra_patterns: tuple[str, ...] = ()
    """Required files that another program may have left out of its download."""


_WEIGHTS = ("model.safetensors", "model*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
TRANSFORMERS = Format("config.json", _WEIGHTS, ("tokenizer_config.json", "*processor_config.json"))
SENTENCES = Format("config.json", _WEIGHTS, ("tokenizer_config.json", "modules.json"))
TOKENIZER = Format("tokenizer_config.json", extra_patterns=("tokenizer.json",))
_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_PINNED_REF_PREFIX = "stt-workbook/"  # in the hub's cache, beside `main`, which any other program may move


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str
    directory: Path
    local: bool
    format: Format = TRANSFORMERS
    ref: str = "main"
    """The branch, tag or revision that the user specified."""
    remote_config: bytes = field(default=b"", compare=False, repr=False)
    """The configuration of a model that has not been downloaded."""

    @property
    def config(self) -> dict[str, Any]:
        with wrap_loading_errors(self.name):
            return dict(json.loads(self.remote_config or (self.directory / self.format.config_name).read_bytes()))

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", "")

    def get_identity(self) -> dict[str, str]:
        return {"model": self.directory.name if self.local else self.name, "revision": self.revision}

    @property
    def weights(self) -> list[Path]:
        """The weight files that are on disk."""
        matches = (sorted(self.directory.glob(pattern)) for pattern in self.format.weight_patterns)
        return next(filter(None, matches), [])

    @property
    def missing_files(self) -> str:
        """A description of an absent or damaged file, or "". This reads no weights and makes no request."""
        weights = self.weights
        if self.format.weight_patterns and not weights:
            suffixes = {path.suffix for path in self.directory.rglob("*")} if self.local else set()
            return "" if suffixes & {".safetensors", ".bin"} else "its weights"
        if weights and "-of-" in weights[0].name:
            for index_path in self.directory.glob(f"*{weights[0].suffix}.index.json"):
                with wrap_loading_errors(self.name):
                    shards = set(json.loads(index_path.read_bytes())["weight_map"].values())
                if missing_shards := shards - {path.name for path in weights}:
                    return min(missing_shards)
        for path in weights:
            try:
                if path.suffix == ".safetensors":
                    safe_open(path, "numpy")  # checks the header against the file's length
            except OSError, SafetensorError:
                return f"a readable {path.name}"
        patterns = filter(None, (self.format.config_name, *self.format.extra_patterns))
        return "" if self.local else next(filter(self._needs_download, patterns), "")

    def _needs_download(self, pattern: str) -> bool:
        """Return whether no file on disk matches `pattern`, and one on the hub may."""
        if any(self.directory.glob(pattern)) or hub.try_to_load_from_cache(self.name, pattern, revision=self.revision):
            return False
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.name, revision=self.revision)
            return any(fnmatch(file.path, pattern) for file in tree)
        return True

    def list_remote_files(self) -> dict[str, int]:
        """Return the size of each file on the hub that the model needs."""
        with wrap_loading_errors(self.name):
            _check_hub_connection(self.name, self.revision)
            tree = hub.HfApi().list_repo_tree(self.name, recursive=True, revision=self.revision)
            sizes = {file.path: file.size for file in tree if hasattr(file, "size")}

        # sentence-transformers keeps later layers in numbered directories. Other directories hold other formats.
        paths = [path for path in sizes if "/" not in path or re.match(r"\d+_|additional_chat", path)]
        matches = ([path for path in paths if fnmatch(Path(path).name, p)] for p in self.format.weight_patterns)
        weights = next(filter(None, matches), [])
        return {path: sizes[path] for path in paths if path.endswith(_CONFIG_SUFFIXES) or path in weights}

    def fetch(self) -> Path:
        """Download what is missing, and return the directory that holds the complete model."""
        if self.missing_files and not self.local:
            sizes = self.list_remote_files()
            self._pin_revision()  # now, so that an interrupted download resumes with the same revision
            log.info("Downloading %s, %.1f GB.", self.name, sum(sizes.values()) / 1e9)
            with wrap_loading_errors(self.name):
                # The weights come last, so that an interrupted download is detected.
                config_files = [path for path in sizes if path.endswith(_CONFIG_SUFFIXES)]
                with hub.utils.disable_progress_bars():  # snapshot_download also records the revision's file list
                    hub.snapshot_download(self.name, revision=self.revision, allow_patterns=config_files)
                for path in sizes:
                    hub.hf_hub_download(self.name, path, revision=self.revision)
        if missing := self.missing_files:
            advice = "Restore the file." if self.local else f"Delete {self.directory.parents[1]} to download it again."
            raise SttError(f"Cannot load the model {self.name!r}: it lacks {missing}. {advice}")
        self._pin_revision()
        return self.directory

    def _pin_revision(self) -> None:
        """Record the revision to which `ref` resolves from now on, which a download by revision does not do."""
        if self.local or self.ref == self.revision:
            return
        refs = self.directory.parents[1] / "refs"
        for path in (refs / self.ref, refs / (_PINNED_REF_PREFIX + self.ref)):
            with suppress(OSError, SttError):  # the hub's cache may be read-only
                if not path.exists() or not self.directory.with_name(path.read_text()).is_dir():
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_text(self.revision)


def resolve_checkpoint(name: str, format: Format = TRANSFORMERS) -> Checkpoint:
    """Resolve a local directory, or a hub model given as `owner/name` or `owner/name@revision`.

    Nothing is written. A model that was used before keeps its revision, and needs no network.
    """
    directory = Path(name).expanduser()
    if os.path.isdir(directory):
        # Hidden directories, such as .git, change with no change to the model.
        paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
        files = sorted(path for path in paths if not any(part.startswith(".") for part in path.parts[:-1]))
        return Checkpoint(str(directory), hash_file_stats(directory, files), directory.resolve(), True, format)
    repository, _, ref = name.partition("@")
    ref = ref or "main"
    root = Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    with wrap_loading_errors(name):
        for ref_path in (root / "refs" / (_PINNED_REF_PREFIX + ref), root / "refs" / ref):
            directory = root / "snapshots" / (ref_path.read_text() if ref_path.is_file() else ref)
            file_names = [format.config_name] if format.config_name else format.weight_patterns
            if any((directory / file_name).is_file() for file_name in file_names):
                return Checkpoint(repository, directory.name, directory, False, format, ref)
        revision, config = _fetch_revision(repository, ref, format.config_name)
    return Checkpoint(repository, revision, root / "snapshots" / revision, False, format, ref, config)


def hash_file_stats(directory: Path, files: list[Path]) -> str:
    """Hash each file's name, size and modification time. Hashing gigabytes of weights would slow every start."""
    stats = [(directory / path).stat() for path in files]
    entries = [(path.as_posix(), stat.st_size, stat.st_mtime_ns) for path, stat in zip(files, stats, strict=True)]
    return hashlib.sha1(repr(entries).encode()).hexdigest()


def _fetch_revision(repository: str, ref: str, config_name: str) -> tuple[str, bytes]:
    """Return the revision on the hub and the content of its file `config_name`, leaving the hub's cache unchanged.

    The revision is that of a file, as in transformers: a mirror may report one whose files it does not hold.
    """
    _check_hub_connection(repository, ref)
    with tempfile.TemporaryDirectory() as cache_dir, hub.utils.disable_progress_bars():
        if not config_name:
            snapshot = hub.snapshot_download(
                repository, revision=ref, allow_patterns="*config.json", cache_dir=cache_dir
            )
            return Path(snapshot).name, b""
        path = Path(hub.hf_hub_download(repository, config_name, revision=ref, cache_dir=cache_dir))
        return path.parent.name, path.read_bytes()


def _check_hub_connection(repository: str, revision: str | None) -> None:
    """Make one request that fails at once. A download would retry for half a minute on each file."""
    hub.HfApi().model_info(repository, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)


@contextmanager
def wrap_loading_errors(name: str) -> Iterator[None]:
    """Convert any exception into an `SttError` that names the model."""
    try:
        yield
    except SttError:
        raise
    except Exception as error:  # the hub, the file formats and the models share no base class
        cause = summarize_error(error).rstrip(".")
        if is_out_of_memory(error):
            raise SttError(
                f"Ran out of memory while loading {name}. Close what else uses the device, set precision=float16 if "
                f"it is float32, or choose a smaller model; --dry-run estimates the need. ({cause[:200]})"
            ) from None
        raise SttError(
            f"Cannot load the model {name!r}: {cause}. Check the name and the connection to huggingface.co, "
            "or give a local directory. For offline use, run `stt models fetch` first."
        ) from error
