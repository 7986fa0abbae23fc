extends: onnx
description: As onnx, with 4-bit weights
weights: {bits: 4}
