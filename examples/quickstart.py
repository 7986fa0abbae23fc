"""Quantizes the demo classifier with the Python API: `python examples/quickstart.py [output directory]`."""

import sys
from pathlib import Path

import zooquant

demo = Path(__file__).parent / "demo"
model = zooquant.load_model(demo / "models/classifier.onnx", preprocess={"channel_order": "rgb", "raw_scale": 1})
quantized = zooquant.quantize_model(model, demo / "data/calibration", target="tflite")

# One image, in float and as the integers that the chip stores.
image = demo / "data/evaluation/00.png"
print(zooquant.run_model(model, image))
print(zooquant.run_model(quantized, image, dequantize=False))

# Accuracy against float, and the layers that contribute most to the output error.
result = zooquant.compare_models(model, quantized, demo / "data/evaluation", labels=demo / "data/classes.txt")
print(result)
print(result.layers.nlargest(3, "blame")[["tensor", "operator", "sqnr_db", "blame"]])
if result.status != "pass":
    sys.exit(result.message)

export = zooquant.export_model(quantized, sys.argv[1] if len(sys.argv) > 1 else "exported")
print(*export.files.values(), sep="\n")
