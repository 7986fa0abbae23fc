extends: cv18xx
description: Sophgo CV18xx in bfloat16, as tpu-mlir compiles for it
bfloat16: {everywhere: true}
