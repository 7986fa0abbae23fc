extends: tflite-micro  # which runs the operators that stay on the CPU
description: Arm Ethos-U55, with the arithmetic of LiteRT's reference kernels
backend: ethos_u
accelerator: ethos-u55-128
weights: {min_bits: 5}  # Vela entropy-codes them, and large layers are bound by reading them
max_gate_adapters: {HardSwish: 9, Swish: 0}  # each is a further pass of the NPU over a large tensor
min_offset_channels: 2048  # a vocabulary; a classifier keeps one 8-bit layer
rounding:
  operators: {Gemm: float64, Linear: float64}
recipes: {ByteLstm: litert, Gemm: litert, Linear: litert, Rsqrt: litert, Sigmoid: litert, Softmax: litert, Tanh: litert}
builtins:
  # These are written as transposes, which the NPU runs.
  DEPTH_TO_SPACE: ""
  SPACE_TO_DEPTH: ""
  # The NPU adds types to these.
  EXP: int8 int16 float32
  GELU: int8
  LOG: int8 int16 float32
  MIRROR_PAD: int8 int16 float32
  REDUCE_MAX: int8 int16 float32
  REDUCE_MIN: int8 int16 float32
  RESIZE_BILINEAR: int8 int16 float32
  TILE: int8 int16
