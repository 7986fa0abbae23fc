"""Functions in float64 and from the C library, for compilers and runtimes that fill lookup tables with them."""

import ctypes
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.ir.graph import get_attributes


def _compute_gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "Exp": np.exp,
    "Gelu": _compute_gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    "HardSwish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}


def call_libm(name: str, values: Array) -> Array:
    """Runtimes fill their tables from the C library's float32 functions, whose last bit differs from NumPy's."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return np.array([function(value) for value in values.tolist()], np.float32)


def get_float64_function(node: ir.Node) -> Callable[[Array], Array] | None:
    function = FUNCTIONS.get(node.op_type)
    return function and np.errstate(over="ignore")(partial(function, **get_attributes(node)))
