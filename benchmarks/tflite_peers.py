"""Converts one timm model to a full-integer .tflite with another tool: `tflite_peers.py TOOL MODEL PIXELS.npy RESULT`.

It does not import zooquant, so each tool runs in its own environment (envs/onnx2tf.txt, envs/litert-torch.txt).
MODEL is an ONNX file for onnx2tf, and a timm name for litert-torch. PIXELS holds normalized NHWC images.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np


def convert_with_onnx2tf(model: str, pixels: str, result: str) -> None:
    import onnx2tf

    # It would download this file, which it uses only to check its own conversion.
    np.save("calibration_image_sample_data_20x128x128x3_float32.npy", np.load(pixels)[:20, :128, :128])
    onnx2tf.convert(
        input_onnx_file_path=shutil.copy(model, "."),  # it rewrites its input
        output_folder_path="converted",
        tflite_backend="tf_converter",
        output_integer_quantized_tflite=True,
        custom_input_op_name_np_data_path=[["input", pixels, np.zeros(3), np.ones(3)]],
        non_verbose=True,
    )
    shutil.copy(next(Path("converted").glob("*_full_integer_quant.tflite")), result)


def convert_with_litert_torch(model: str, pixels: str, result: str) -> None:
    import litert_torch
    import timm
    import torch
    from ai_edge_quantizer import quantizer, recipe

    images = np.load(pixels)
    network = litert_torch.to_channel_last_io(timm.create_model(model, pretrained=True), args=[0]).eval()
    litert_torch.convert(network, (torch.from_numpy(images[:1]),)).export("float.tflite")
    tool = quantizer.Quantizer("float.tflite", recipe.static_wi8_ai8())
    statistics = tool.calibrate({"serving_default": [{"args_0": image[None]} for image in images]})
    Path(result).write_bytes(tool.quantize(statistics).quantized_model)


if __name__ == "__main__":
    tool_name, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        {"onnx2tf": convert_with_onnx2tf, "litert-torch": convert_with_litert_torch}[tool_name](*arguments)
