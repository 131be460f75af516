"""Resolve an image's name to its id, however a person, a program or another system has spelled it."""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError

_ABSOLUTE_PATH = re.compile(r"/|\\\\|[A-Za-z]:[/\\]")
_DIRECTORY = re.compile(rf"(?:^|(?<=:)(?!//))(?:{_ABSOLUTE_PATH.pattern}).*[/\\]")  # also after a prefix; not in a URL


class NameResolver:
    r"""Resolves names among `ids`, which are paths relative to `directory` if that is given.

    Letter case, Unicode form, the direction of slashes and a missing suffix are ignored. Directories are not.

    >>> names = NameResolver(["a.jpg", "2019/Café.jpg"])
    >>> names.find(r"2019\CAFÉ"), names.find("D:/photos/a.jpg"), names.find("2019/a.jpg"), names.find("Café.jpg")
    ('2019/Café.jpg', 'a.jpg', None, None)
    """

    def __init__(self, ids: Iterable[str], directory: str | Path | None = None) -> None:
        self._ids = dict.fromkeys(ids)
        self._directory = Path(os.path.abspath(os.path.expanduser(directory))) if directory else None
        self._ids_by_key: defaultdict[str, list[str]] = defaultdict(list)
        for item_id in self._ids:
            normalized = normalize_name(item_id)
            for key in {normalized, posixpath.splitext(normalized)[0]}:  # data sets often omit the suffix
                self._ids_by_key[key].append(item_id)
        self._subdirectories = {key.partition("/")[0] for key in self._ids_by_key if "/" in key}

    def find(self, name: str) -> str | None:
        """Return the id that `name` refers to, or None. Raise SttError if several match.

        An absolute path from another machine matches by its longest tail that is an id. A relative path may begin
        with the name of `directory` itself.
        """
        if name in self._ids:
            return name
        relative = self.make_relative(name)
        if relative in self._ids:
            return relative
        if self._directory and os.path.isfile(path := self._directory / relative):  # only this very file may match
            variants = self.find_variants(relative)
            return next((variant for variant in variants if _is_same_file(path, self._directory / variant)), None)
        parts = relative.split("/")
        for start in range(len(parts)):
            may_skip = not start or _ABSOLUTE_PATH.match(relative) or self._is_directory_name("/".join(parts[:start]))
            if may_skip and (item_id := self._find_unique("/".join(parts[start:]), name)):
                return item_id
        return None

    def find_all(self, names: Iterable[str]) -> dict[str, str]:
        """Return the id of each name that has one. The names may all begin with a directory that the ids omit.

        >>> NameResolver(["a.jpg", "b.jpg"]).find_all(["images/a.jpg", "images/2019/b.jpg"])
        {'images/a.jpg': 'a.jpg'}
        """
        paths = {name: self.make_relative(name).split("/") for name in names}
        levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
        prefix = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        best: dict[str, str] = {}
        if prefix and not self._is_subdirectory(prefix[0]):
            for start in range(1, len(prefix) + 1):
                ids = {name: self._find_unique("/".join(parts[start:]), name) for name, parts in paths.items()}
                best = max(best, {name: item_id for name, item_id in ids.items() if item_id}, key=len)
        return best or {name: item_id for name in paths if (item_id := self.find(name))}

    def find_variants(self, name: str) -> list[str]:
        """Return every id that differs from `name` in spelling only."""
        return self._ids_by_key.get(normalize_name(name), [])

    def make_relative(self, name: str) -> str:
        """Return `name` with forward slashes, and relative to `directory` if it lies inside."""
        name = _normalize_path(name)
        if self._directory and (path := Path(os.path.normpath(self._directory / name))).is_relative_to(self._directory):
            return path.relative_to(self._directory).as_posix()
        return name

    def _find_unique(self, tail: str, name: str) -> str | None:
        matches = [tail] if tail in self._ids else self.find_variants(tail)
        if len(matches) > 1:
            raise SttError(f"{name!r} could be {' or '.join(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def _is_subdirectory(self, name: str) -> bool:
        on_disk = bool(name and self._directory and os.path.isdir(self._directory / name))
        return on_disk or normalize_name(name) in self._subdirectories

    def _is_directory_name(self, prefix: str) -> bool:
        matches = bool(self._directory and normalize_name(str(self._directory)).endswith(f"/{normalize_name(prefix)}"))
        return matches and not self._is_subdirectory(prefix.partition("/")[0])


def normalize_name(name: str) -> str:
    """Return a key that all spellings of `name` share."""
    return unicodedata.normalize("NFKC", _normalize_path(name)).casefold()


def redact_paths(value: Any) -> Any:
    """Replace the directory of each absolute path in a string or a JSON value by a hash. Unequal paths stay unequal.

    >>> redact_paths({"encoder": "open_clip:ViT-B-32:/home/ada/best.pt", "url": "http://localhost/v1", "id": "a/b"})
    {'encoder': 'open_clip:ViT-B-32:elsewhere/7817ac83/best.pt', 'url': 'http://localhost/v1', 'id': 'a/b'}
    """
    if isinstance(value, str):
        return _DIRECTORY.sub(_hash_directory, value)
    if isinstance(value, dict):
        return {redact_paths(key): redact_paths(element) for key, element in value.items()}
    return [redact_paths(element) for element in value] if isinstance(value, list | tuple) else value


def _hash_directory(match: re.Match[str]) -> str:
    return f"elsewhere/{hashlib.sha256(ascii(match[0]).encode()).hexdigest()[:8]}/"


def _normalize_path(name: str) -> str:
    return posixpath.normpath(name.strip().strip('"').replace("\\", "/")) if name else ""


def _is_same_file(first: Path, second: Path) -> bool:
    """Two spellings are one file on a case-insensitive file system."""
    return os.path.isfile(second) and first.samefile(second)
