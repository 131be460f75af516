"""Load a user's method or encoder from a file, and report where a user's code failed."""

import inspect
import os
import pkgutil
import re
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stt_lib.errors import SttError, summarize_error
from stt_lib.support.fingerprint import LIBRARY_PATHS, is_user_code

_import_lock = threading.RLock()
_loaded_files: dict[Path, SourceFile] = {}


class SourceFile:
    """A user's Python file. It imports the modules in its own directory, even if other files have namesakes."""

    def __init__(self, path: Path) -> None:
        self.path, self._modules, self._instances = path, dict[str, ModuleType](), dict[str, Any]()
        with wrap_user_errors(str(path)), self._use_sibling_modules():
            self._globals = runpy.run_path(str(path), run_name=path.stem)
        self._paths = [path, *sorted(Path(module.__file__) for module in self._modules.values() if module.__file__)]
        # A function may also import a sibling when it is called.
        identifiers = set(re.findall(r"\w+", path.read_text(errors="replace")))
        self._paths += [sibling for sibling in sorted(path.parent.glob("*.py")) if sibling.stem in identifiers]
        self.code = self.read_code()

    def read_code(self) -> list[bytes]:
        """The current content of the file and of the siblings that it imports."""
        return [path.read_bytes().replace(b"\r\n", b"\n") for path in self._paths if path.exists()]

    def get_callable(self, name: str) -> Callable[..., Any]:
        if not callable(self._globals.get(name)):
            raise SttError(f"{self.path} has no function {name!r}. It has: {self._list_definitions()}.")
        return self._globals[name]

    def get_instance(self, name: str) -> Any:
        """The object `name`. If that is a class or a function, it is called once, with no arguments."""
        if name not in self._globals:
            raise SttError(f"{self.path} has no object {name!r}. It has: {self._list_definitions()}.")
        if name not in self._instances:
            value = self._globals[name]
            with wrap_user_errors(f"{name} in {self.path}"), self._use_sibling_modules():
                self._instances[name] = value() if inspect.isclass(value) or inspect.isfunction(value) else value
        return self._instances[name]

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapper under which `function` can import the file's siblings."""
        get_callable_name(function)

        @wraps(function, updated=())
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            with self._use_sibling_modules():
                return function(*arguments, **keywords)

        return call_function

    def _list_definitions(self) -> str:
        names = [name for name, value in self._globals.items() if getattr(value, "__module__", "") == self.path.stem]
        return ", ".join(names) or "none"

    @contextmanager
    def _use_sibling_modules(self) -> Iterator[None]:
        directory = str(self.path.parent)
        sibling_names = {module.name for module in pkgutil.iter_modules([directory])}

        def pop_namesakes() -> dict[str, ModuleType]:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in sibling_names]
            return {name: sys.modules.pop(name) for name in names if is_user_code(sys.modules[name])}

        with _import_lock:
            displaced_modules = pop_namesakes()
            sys.modules.update(self._modules)
            sys.path.insert(0, directory)
            try:
                yield
            finally:
                sys.path.remove(directory)
                self._modules = pop_namesakes()
                sys.modules.update(displaced_modules)


def split_file_reference(reference: object) -> tuple[str, str] | None:
    """The file and the name in `FILE.py:NAME`, or None for any other value.

    >>> split_file_reference("mine.py:product"), split_file_reference("open_clip:ViT-B-32")
    (('mine.py', 'product'), None)
    """
    file_name, _, name = str(reference).rpartition(":")
    return (file_name, name) if file_name.lower().endswith(".py") else None


def load_source_file(file_name: str) -> SourceFile:
    """The file is executed again only if it, or a sibling that it imports, has changed."""
    path = Path(os.path.expanduser(file_name)).resolve()
    try:
        path.read_bytes()
    except OSError as error:
        raise SttError(f"Cannot read {file_name}: {error.strerror}. Check the path.") from None
    if path not in _loaded_files or _loaded_files[path].read_code() != _loaded_files[path].code:
        _loaded_files[path] = SourceFile(path)
    return _loaded_files[path]


def get_callable_name(function: Callable[..., Any]) -> str:
    """The name of a user's method. Anything but a Python callable with a parameter is refused."""
    unwrapped: Any = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
    is_python = hasattr(unwrapped, "__code__") or hasattr(type(unwrapped).__call__, "__code__")
    if not is_python or not inspect.signature(function).parameters:
        raise SttError(f"{name} is not a method. Write a function that takes `data` and returns scores [Q, N].")
    return name


@contextmanager
def wrap_user_errors(description: str) -> Iterator[None]:
    """Convert any exception to a one-line `SttError` that names the line of the user's code."""
    try:
        yield
    except SttError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(("<frozen", *LIBRARY_PATHS))]
        location = f" at {user_frames[0].filename}, line {user_frames[0].lineno}" if user_frames else ""
        cause = f"{type(error).__name__}: {summarize_error(error)}"
        raise SttError(f"{description} failed{location}: {cause}. Correct it and run again.") from error
