extends: onnx
description: As onnx, but activation functions act on the accumulator
backend: onnx
fuse: [Relu, Clip, LeakyRelu, Sigmoid, HardSigmoid, Tanh, Swish, HardSwish, Gelu, Mish, Elu, Selu, Softplus]
