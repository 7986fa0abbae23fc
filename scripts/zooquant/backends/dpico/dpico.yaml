description: HiSilicon DPICO with 16-bit activations (compile_mode 1)
backend: dpico
approximation: DPICO's arithmetic is not public, so these results are an approximation
activations: {dtype: int16, symmetric: true}
rounding: {accumulator: single, from_float: half_even}
