extends: tflite
description: LiteRT's reference kernels with 16-bit activations and 8-bit weights
backend: tflite
activations: {dtype: int16, symmetric: true}
