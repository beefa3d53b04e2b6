"""Adds batchloom_proto, which lies beside this folder in the repository and inside it in a source distribution."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddProto(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        inside = Path(self.root, "batchloom_proto")
        source = inside if inside.is_dir() else Path(self.root).parent / "proto" / "batchloom_proto"
        build_data["force_include"][str(source)] = "batchloom_proto"
