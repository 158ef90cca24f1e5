"""Gives the wheel's `meshlm/` folder its `__init__.py`."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["meshlm.py"] = "__init__.py"
