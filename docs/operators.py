"""Regenerates the operator lists at the end of formats.md from the registries: `python docs/operators.py`."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).with_name("formats.md")
MARKER = "<!-- The rest of this page is written by docs/operators.py. -->\n"
TITLES = {"caffe": "Caffe", "nnapi": "NNAPI", "paddle": "Paddle", "tensorflow": "TensorFlow", "tflite": "TFLite"}


def _format_row(title: str, names: Iterable[str]) -> str:
    return f"| {title} | {', '.join(f'`{name}`' for name in sorted(set(names), key=lambda n: (n.lower(), n)))} |\n"


def render_page() -> str:
    from zooquant.config.source import FORMATS
    from zooquant.frontends.onnx.qoperators import QOPERATORS
    from zooquant.frontends.tensorflow.unrolling import UNROLLED
    from zooquant.ir.graph import OPSET
    from zooquant.lowering.backend import load_backend
    from zooquant.simulator.registry import INTEGER_OPERATORS as KERNELS
    from zooquant.targets import load_target

    load_backend(load_target("tflite"))  # registers the kernels of every back end
    op_types = {key: [*importlib.import_module(f"zooquant.frontends.{key}").OPERATORS] for key in FORMATS.values()}
    op_types["tensorflow"] += UNROLLED
    del op_types["onnx"]
    return "".join(
        [
            PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER,
            "\n| Format | Operators that are read |\n| --- | --- |\n",
            f"| ONNX | All that onnxruntime runs at opset {OPSET}, with `ai.onnx.ml` and `com.microsoft` |\n",
            _format_row("ONNX, on integer kernels", ["DequantizeLinear", "QuantizeLinear", *QOPERATORS]),
            *(_format_row(TITLES[key], op_types[key]) for key in sorted(op_types)),
            "\n| IR | Operators |\n| --- | --- |\n",
            _format_row("With an integer kernel", KERNELS),
            _format_row("Of those, able to fuse an activation", (key for key in KERNELS if KERNELS[key].fuses_clamp)),
        ]
    )


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.parents[1] / "scripts"))
    PAGE.write_text(render_page(), encoding="utf-8")
