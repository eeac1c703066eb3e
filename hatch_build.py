"""Bundles the web files whenever the package is built, with the Node that `[build-system]` fetches from PyPI."""

import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WebBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run(["npm", "ci", "--include=dev", "--ignore-scripts"], cwd=self.root, check=True)
        subprocess.run(["npm", "run", "build"], cwd=self.root, check=True)
