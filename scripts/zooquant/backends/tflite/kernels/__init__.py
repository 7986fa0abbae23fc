"""The integer kernels of LiteRT, where they differ from the default ones: the recipe `litert`."""

from zooquant.backends.tflite.kernels import arithmetic, layers, lstm, softmax, svdf, tables  # noqa: F401
