description: LiteRT's reference kernels
backend: tflite
activations: {dtype: int8, symmetric: false}
rounding:
  accumulator: double
  operators: {Gemm: float64, Linear: float64}
  from_float: half_away
recipes: {
  Abs: litert, Add: litert, AveragePool: litert, Clip: litert, Concat: litert, Conv: litert, ConvTranspose: litert,
  Elu: litert, Exp: litert, Gelu: litert, GlobalAveragePool: litert, HardSwish: litert, LeakyRelu: litert, Log: litert,
  Mul: litert, PRelu: litert, ReduceMean: litert, Relu: litert, Resize: litert, Rsqrt: litert,
  Sigmoid: litert, Softmax: litert, Sqrt: litert, Sub: litert, Tanh: litert,
}
same_scale: [AveragePool, Concat, Resize]
fixed_ranges: {Softmax: [0, 1], ScaledSoftmax: [0, 1], Sigmoid: [0, 1], Tanh: [-1, 1], UnitLength: [-1, 1]}
uniform_types: true
adds_operators: true
wide_activations: [Gelu]
builtins:
  # Arithmetic
  ADD: int8 int16 float32 int32 int64
  SUB: int8 int16 float32 int32 int64
  MUL: int8 int16 float32 int32 int64
  DIV: float32 int32
  POW: float32
  FLOOR_MOD: int32 int64
  SQUARED_DIFFERENCE: int8 float32
  MAXIMUM: int8 int16 float32 int32 int64
  MINIMUM: int8 int16 float32 int32 int64
  # Activation functions
  ABS: int8 int16 float32 int32
  CEIL: float32
  COS: float32
  ELU: int8 float32
  EXP: int8 int16 float32
  FLOOR: float32
  GELU: int8 int16 float32
  HARD_SWISH: int8 float32
  LEAKY_RELU: int8 int16 float32
  LOG: int8 int16 float32
  LOGISTIC: int8 int16 float32
  NEG: float32 int32 int64
  PRELU: int8 int16 float32
  RELU: int8 int16 float32
  ROUND: float32
  RSQRT: int8 int16 float32
  SIGN: float32
  SIN: float32
  SQRT: int8 int16 float32
  TANH: int8 int16 float32
  # Layers
  AVERAGE_POOL_2D: int8 int16 float32
  BATCH_MATMUL: int8 int16 float32
  CONV_2D: int8 int16 float32
  DEPTHWISE_CONV_2D: int8 int16 float32
  FULLY_CONNECTED: int8 int16 float32
  LOCAL_RESPONSE_NORMALIZATION: float32
  LOG_SOFTMAX: float32
  LSTM: int8
  MAX_POOL_2D: int8 int16 float32
  RESIZE_BILINEAR: int8 int16 float32
  RESIZE_NEAREST_NEIGHBOR: int8 int16 float32
  SOFTMAX: int8 int16 float32
  SVDF: int8
  TRANSPOSE_CONV: int8 int16 float32
  UNIDIRECTIONAL_SEQUENCE_LSTM: int8
  # Reductions
  ARG_MAX: int8 float32 int32
  ARG_MIN: int8 float32 int32
  CUMSUM: float32 int32 int64
  MEAN: int8 int16 float32
  NON_MAX_SUPPRESSION_V4: float32
  REDUCE_MAX: int8 int16 float32 int32 int64
  REDUCE_MIN: int8 int16 float32 int32 int64
  REDUCE_PROD: float32 int32 int64
  SUM: int8 int16 float32 int32 int64
  TOPK_V2: float32 int32 int64
  # Comparisons and logic
  EQUAL: int8 int16 float32 int32 int64 bool
  GREATER: float32 int32 int64
  GREATER_EQUAL: float32 int32 int64
  LESS: float32 int32 int64
  LESS_EQUAL: float32 int32 int64
  LOGICAL_AND: bool
  LOGICAL_NOT: bool
  LOGICAL_OR: bool
  SELECT_V2: int8 int16 float32 int32 int64 bool
  # Conversions
  CAST: int8 int16 float32 int32 int64 bool uint8 float16 float64
  DEQUANTIZE: int8 int16 uint8
  QUANTIZE: int8 int16 uint8 int32
  # Data movement
  CONCATENATION: int8 int16 float32 int32 int64 bool uint8
  DEPTH_TO_SPACE: int8 float32
  GATHER: int8 int16 float32 int32 int64 bool uint8
  GATHER_ND: int8 int16 float32 int32 int64 bool uint8
  MIRROR_PAD: int8 int16 float32 int32 int64 uint8
  PAD: int8 int16 float32 int32 int64 uint8
  PADV2: int8 int16 float32 int32 int64 uint8
  RESHAPE: int8 int16 float32 int32 int64 bool uint8 float16 float64 uint16 uint32
  SLICE: int8 int16 float32 int32 int64 bool uint8
  SPACE_TO_DEPTH: int8 float32
  SPLIT_V: int8 int16 float32 int32 int64 uint8
  STRIDED_SLICE: int8 int16 float32 int32 int64 bool uint8
  TILE: int8 int16 float32 int32 int64 bool uint8
  TRANSPOSE: int8 int16 float32 int32 int64 bool uint8 float16 float64
max_ranks: {
  ADD: 6, BATCH_MATMUL: 5, DIV: 5, EQUAL: 4, FLOOR_MOD: 4, GREATER: 4, GREATER_EQUAL: 4, LESS: 4, LESS_EQUAL: 4,
  LOGICAL_AND: 4, LOGICAL_OR: 4, MAXIMUM: 5, MINIMUM: 5, MUL: 6, PAD: 5, PADV2: 5, POW: 4, PRELU: 4, SELECT_V2: 5,
  SQUARED_DIFFERENCE: 4, SUB: 6, TRANSPOSE: 6,
}
