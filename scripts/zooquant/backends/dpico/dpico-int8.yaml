extends: dpico
description: HiSilicon DPICO with 8-bit activations (compile_mode 0)
activations: {dtype: int8, symmetric: false}
