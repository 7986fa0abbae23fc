"""TensorFlow Lite Micro has LiteRT's constraints, with its own interpreter."""

from zooquant.backends.tflite.backend import TfliteBackend
from zooquant.backends.tflite_micro import builder  # noqa: F401  (a change to it reruns legalization)
from zooquant.backends.tflite_micro.runtime import MicroRuntime


class MicroBackend(TfliteBackend):
    runtime_class = MicroRuntime


BACKEND = MicroBackend
