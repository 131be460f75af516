"""A hash of a user's function, by which a run distinguishes it from any other."""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

LIBRARY_PATHS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def compute_fingerprint(root: object) -> str:
    """A hash of `root` and of all that it refers to: helpers, globals, closures, attributes and weights."""
    digest, pending = hashlib.sha256(), [root]
    visited: dict[int, tuple[int, object]] = {}  # each object is kept alive, so that no other can take its id
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes | int | float | complex | None):
            digest.update(value if isinstance(value, bytes) else ascii(value).encode())
        elif id(value) in visited:
            digest.update(b"again %d" % visited[id(value)][0])
        else:
            visited[id(value)] = len(visited), value
            children = _list_children(value)
            digest.update(f"{type(value).__name__} of {len(children)}".encode())
            pending += children
    return digest.hexdigest()


def is_user_code(value: Any) -> bool:
    """Whether a class, function or module is defined outside the installed libraries."""
    if inspect.isclass(value):
        module = sys.modules.get(value.__module__)
        return module is None or module.__name__ == "__main__" or is_user_code(module)
    file = value.__code__.co_filename if inspect.isfunction(value) else getattr(value, "__file__", None)
    if not file or str(file).startswith("<frozen"):
        return False
    return not any(map(Path(str(file)).is_relative_to, LIBRARY_PATHS))


def _list_children(value: Any) -> list[Any]:
    """The values that `value` consists of. An installed library's code counts by its name only."""
    if isinstance(value, torch.Tensor):
        content = value.detach().to_dense().cpu().reshape(-1).view(torch.uint8)
        return [str(value.dtype), *value.shape, content.numpy().tobytes()]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), *value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, Mapping):
        return [child for pair in value.items() for child in pair]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if isinstance(value, list | tuple) else sorted(value, key=repr)
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if inspect.ismodule(value):
        return [Path(value.__file__ or "").read_text(errors="replace") if is_user_code(value) else value.__name__]
    if inspect.isfunction(value) and is_user_code(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_list_referenced_values(value)]
    if inspect.isclass(value) and is_user_code(value):
        return [*value.__bases__, *(member for name, member in vars(value).items() if name != "__module__")]
    if inspect.ismethod(value) or isinstance(value, property):
        return [value.fget] if isinstance(value, property) else [value.__func__, value.__self__]
    if hasattr(value, "__qualname__"):  # a library's decorator may wrap a user's function
        return [value.__qualname__, getattr(value, "__wrapped__", None)]
    try:
        pickle_state = value.__reduce_ex__(4)
    except Exception:  # such as a lock or an open file, which has no value to hash
        return []
    return [list(child) if isinstance(child, Iterator) else child for child in pickle_state]


def _list_referenced_values(function: FunctionType) -> list[Any]:
    """The globals and closure variables that `function` names, and the attributes that it names of a user's modules."""
    names = sorted(_collect_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    namespaces = [vars(value) for value in values if inspect.ismodule(value) and is_user_code(value)]
    return values + [namespace[name] for namespace in namespaces for name in names if name in namespace]


def _collect_names(code: CodeType) -> set[str]:
    nested = (_collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
