extends: tflite
description: TensorFlow Lite Micro's reference kernels
backend: tflite_micro
rounding:
  operators: {Gemm: double, Linear: double}
recipes: {ByteLstm: micro, Gemm: micro, Linear: micro, Rsqrt: micro, Sigmoid: micro, Softmax: micro, Tanh: micro}
wide_activations: []
index_dtype: int32
max_concatenation_inputs: 10
max_ranks: {CONCATENATION: 6, TRANSPOSE: 5}
# The operators that have fewer types than in LiteRT. No tensor is int64.
builtins:
  ABS: int8 int16 float32
  ARG_MAX: int8 float32
  ARG_MIN: int8 float32
  CAST: int8 int16 float32 int32 bool
  CONCATENATION: int8 int16 float32 int32 bool
  CUMSUM: float32
  EQUAL: int8 float32 int32 bool
  EXP: float32
  FLOOR_MOD: float32
  GATHER: int8 float32
  GATHER_ND: int8 float32
  GELU: ""
  LOCAL_RESPONSE_NORMALIZATION: ""
  LOG: float32
  LSTM: ""
  MIRROR_PAD: int8 float32
  NEG: float32
  NON_MAX_SUPPRESSION_V4: ""
  PAD: int8 int16 float32 int32
  PADV2: int8 int16 float32 int32
  POW: ""
  REDUCE_MAX: int8 float32
  REDUCE_MIN: int8 float32
  REDUCE_PROD: ""
  RESHAPE: int8 int16 float32 int32 bool uint8
  RESIZE_BILINEAR: int8 float32
  SELECT_V2: int8 int16 float32
  SIGN: ""
  SLICE: int8 int16 float32 int32 bool
  SPLIT_V: int8 int16 float32 int32
  SQRT: float32
  STRIDED_SLICE: int8 int16 float32 int32 bool
  SUM: int8 int16 float32
  TILE: ""
  TOPK_V2: ""
  TRANSPOSE: int8 int16 float32
