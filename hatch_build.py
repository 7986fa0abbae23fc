"""Puts the workflow into the wheel, as `zooquant/bundle/`, laid out as it is here."""

import platform
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLED = (
    "Snakefile",
    "rules",
    "scripts/*.py",
    "envs/zooquant.yaml",
    "profiles",
    # What `zooquant init` gives a new zoo.
    "examples/demo/models/classifier.onnx",
    "examples/demo/data/calibration",
    "examples/demo/data/evaluation",
    "examples/demo/data/classes.txt",
)


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        required_version = Path(self.root, ".python-version").read_text(encoding="utf-8").strip()
        if not platform.python_version().startswith(f"{required_version}."):
            raise SystemExit(
                f"zooquant requires Python {required_version}, the newest for which onnxruntime and LiteRT have wheels;"
                f" this is {platform.python_version()}. Create an environment with: uv venv --python {required_version}"
            )
        if version != "editable":  # which uses the checkout itself
            for path in (path for pattern in BUNDLED for path in Path(self.root).glob(pattern)):
                build_data["force_include"][str(path)] = f"zooquant/bundle/{path.relative_to(self.root)}"
