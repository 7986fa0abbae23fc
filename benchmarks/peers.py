"""Quantizes one model with another tool: `peers.py SETTING MODEL PIXELS.npy RESULT.onnx`.

It does not import zooquant, so NNCF can run in a separate environment (envs/nncf.txt).
"""

import os
import sys

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

import numpy as np
import onnx

STRIDE = 20  # images per chunk; otherwise onnxruntime's Percentile keeps all activations in memory


def quantize_with_onnxruntime(method: str, model: str, feeds: list[dict[str, np.ndarray]], output_path: str) -> None:
    from onnxruntime import quantization

    class Feeds(quantization.CalibrationDataReader):
        def __len__(self) -> int:
            return len(feeds)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.iterator = iter(feeds[start_index:end_index])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.iterator, None)

    quantization.quantize_static(
        model, output_path, Feeds(), per_channel=True, activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={"CalibStridedMinMax": np.gcd(STRIDE, len(feeds)).item()},
    )  # fmt: skip


def quantize_with_nncf(preset: str, model: str, feeds: list[dict[str, np.ndarray]], output_path: str) -> None:
    import nncf

    settings = {"preset": nncf.QuantizationPreset(preset), "subset_size": len(feeds)}
    onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(feeds), **settings), output_path)


if __name__ == "__main__":
    setting, model, pixels, output_path = sys.argv[1:]
    tool, method = setting.split("-")
    key = onnx.load(model).graph.input[0].name
    run = {"onnxruntime": quantize_with_onnxruntime, "nncf": quantize_with_nncf}[tool]
    run(method, model, [{key: image} for image in np.load(pixels)], output_path)
