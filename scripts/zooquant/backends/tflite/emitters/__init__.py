"""Each IR operator as builtin operators. In integers, they compute exactly what the simulator's kernel does."""

from zooquant.backends.tflite.emitters import (  # noqa: F401  (each registers its emitters)
    data_movement,
    detection,
    elementwise,
    indexing,
    linear,
    pooling,
    recurrent,
    reductions,
)
