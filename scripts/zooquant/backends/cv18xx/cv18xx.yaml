description: Sophgo CV18xx in int8, as tpu-mlir compiles for it
backend: cv18xx
activations: {dtype: int8, symmetric: true}
wide: float
rounding: {accumulator: double, from_float: half_away}
recipes:
  Add: tpu-mlir
  AveragePool: tpu-mlir
  Concat: tpu-mlir
  Elu: tpu-mlir
  Exp: tpu-mlir
  Gelu: tpu-mlir
  GlobalAveragePool: tpu-mlir
  HardSigmoid: tpu-mlir
  HardSwish: tpu-mlir
  LeakyRelu: tpu-mlir
  Mish: tpu-mlir
  Mul: tpu-mlir
  PRelu: tpu-mlir
  ReduceMean: tpu-mlir
  ReduceSum: tpu-mlir
  Sigmoid: tpu-mlir
  Softplus: tpu-mlir
  Softsign: tpu-mlir
  Sub: tpu-mlir
  Swish: tpu-mlir
  Tanh: tpu-mlir
fuse: [Relu, Clip]
fuses_as_relu: true
fixed_ranges: {Sigmoid: [0, 1], Softmax: [0, 1]}
float_operators: [Clip, MatMul, Softmax]
float_with_constant: [Add, Concat, Mul, Sub]
thresholds:
  reshaping: [DepthToSpace, Flatten, Reshape, Squeeze, Transpose, Unsqueeze]
  shared: [Concat, Max, Min]
  backward: [Abs, DepthToSpace, LeakyRelu, MaxPool, MaxPoolMask, Relu]
  forward: [Abs, LeakyRelu, Relu]
  per_tensor: [Gemm, Linear]
  merge_pointwise: true
bfloat16:
  operators: [Div, GRU, InstanceNormalization, LayerNormalization, LogSoftmax, LRN, LSTM, ReduceL2]
  tables: {Elu: 12, Exp: 15, Gelu: 8, Mish: 8, Sigmoid: 12, Softplus: 8, Softsign: 6, Swish: 12, Tanh: 15}
