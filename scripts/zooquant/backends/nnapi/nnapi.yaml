extends: tflite
description: Android's NNAPI, as its CPU kernels compute
approximation: NNAPI's kernels were read and not run, and drivers may differ from them within the CTS tolerances
adds_operators: false
weights: {per_tensor: [Gemm, Linear]}
rounding:
  operators: {Conv: double_nnapi, ConvTranspose: double_nnapi, Gemm: double_nnapi, Linear: double_nnapi}
formats:
  boxes: {dtype: uint16, scale: 0.125}
  anchors: {dtype: int16, scale: 0.125}
