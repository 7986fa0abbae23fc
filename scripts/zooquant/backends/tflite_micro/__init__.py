"""TensorFlow Lite Micro: .tflite files that are verified in its interpreter, and their C source."""

from typing import ClassVar

from zooquant.backends.tflite import EXPORT, VERIFY, TfliteTarget
from zooquant.targets import BackendStep

MODEL_HEADER, MODEL_SOURCE, GOLDEN_HEADER, GOLDEN_SOURCE = C_FILES = "model.h", "model.c", "golden.h", "golden.c"
WRITE_C_SOURCE = BackendStep("write_c_source", f"{__name__}.export", C_FILES)


class MicroTarget(TfliteTarget):
    steps: ClassVar[tuple[BackendStep, ...]] = (EXPORT, VERIFY, WRITE_C_SOURCE)
    resource_columns = ("file_bytes", "arena_bytes")
    builder_class = f"{__name__}.builder:MicroBuilder"


TARGET = MicroTarget
