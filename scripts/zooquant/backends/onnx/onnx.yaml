description: onnxruntime's integer operators
backend: onnx
activations: {dtype: uint8, symmetric: false}
rounding: {accumulator: float32, wide_accumulator: float64, from_float: half_even}
recipes: {Add: onnxruntime, Mul: onnxruntime, AveragePool: onnxruntime, Concat: onnxruntime, Softmax: onnxruntime}
float_operators: [LayerNormalization]  # onnxruntime has no integer kernel for it
adds_operators: true
wide_activations: [Gelu]
