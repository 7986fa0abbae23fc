extends: onnx
description: As onnx, with 16-bit activations
backend: onnx
activations: {dtype: uint16, symmetric: false}
