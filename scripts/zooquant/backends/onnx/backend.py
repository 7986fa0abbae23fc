"""The back end of the `onnx` targets."""

from functools import cached_property

from zooquant.backends.onnx.float_unit import OnnxFloatUnit
from zooquant.lowering.backend import Backend


class OnnxBackend(Backend):
    @cached_property
    def float_unit(self) -> OnnxFloatUnit:
        return OnnxFloatUnit(self.target)


BACKEND = OnnxBackend
