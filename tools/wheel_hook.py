"""Put the notebooks, their modules and the manifests in a wheel. An editable install reads them from the checkout."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PATTERNS = (
    "notebooks/*.ipynb",
    "notebooks/*.py",
    "notebooks/*.toml",
    "data_manifests/*.toml",
    "data_manifests/*/*.csv",
)


class ShippedFilesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        for pattern in PATTERNS:
            for path in Path(self.root).glob(pattern):
                build_data["force_include"][str(path)] = f"stt_lib/{path.relative_to(self.root).as_posix()}"
