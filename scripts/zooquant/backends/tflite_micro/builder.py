"""Composes the builtin operators that TensorFlow Lite Micro lacks from those that it has."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant
from zooquant.backends.tflite.flatbuffer import Operator, Tensor

type Substitution = Callable[[GraphBuilder, Operator, *tuple[Tensor, ...]], Tensor | None]
"""Takes the operator and its inputs. Returns its result, or None if it does not apply."""

MAX_SLICE_COUNT = 64
MAX_INTEGER_EXPONENT = 16
DATA_INPUTS = {
    **dict.fromkeys(["ABS", "CUMSUM", "GATHER", "GATHER_ND", "MIRROR_PAD", "NEG", "TRANSPOSE"], (0,)),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN", "SUM"], (0,)),
    "FLOOR_MOD": (0, 1),
    "SELECT_V2": (1, 2),
}
"""The operators that compute indices and masks in float32, which is exact up to 2**24."""


class MicroBuilder(GraphBuilder):
    def add_operator(self, operator: Operator) -> Sequence[Tensor]:
        try:
            return super().add_operator(operator)
        except UnsupportedError:
            for substitute in (SUBSTITUTIONS.get(operator.name), _compute_in_float):
                if result := substitute and substitute(self, operator, *filter(None, operator.inputs)):
                    return [result]
            raise


def gather_by_slicing(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """With constant indices, one slice for each run of evenly spaced ones."""
    (x, indices), axis = inputs, operator.options["axis"]
    if indices.data is None or x.data is not None:
        return None
    flat = indices.data.ravel()
    step = max(int(np.diff(flat).min()), 1) if flat.size > 1 else 1
    runs = np.split(flat, np.flatnonzero(np.diff(flat) != step) + 1)
    if len(runs) > MAX_SLICE_COUNT:
        return None
    ranges = [range(int(run[0]), int(run[-1]) + 1, step) for run in runs]
    slices = {span: builder.slice(x, {axis: span}) for span in dict.fromkeys(ranges)}
    return builder.reshape(builder.concatenate([slices[span] for span in ranges], axis), operator.outputs[0].shape)


def _compute_in_float(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    y = operator.outputs[0]
    if operator.name not in DATA_INPUTS or y.type not in ("int32", "bool"):
        return None
    converted = [_cast_to_float(builder, x) if i in DATA_INPUTS[operator.name] else x for i, x in enumerate(inputs)]
    return builder.convert(builder.add(operator.name, converted, y.shape, "float32", **operator.options), y.type)


def _cast_to_float(builder: GraphBuilder, x: Tensor) -> Tensor:
    return builder.convert(x, "float32") if x.data is None else make_constant(x.data, "float32")


def _compute_power(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    x, exponent = inputs
    if x.type != "float32":
        return None
    if exponent.data is None or exponent.size > 1:
        is_defined = x.data is not None and (x.data > 0).all()
    else:
        value = exponent.data.item()
        if value % 1 == 0 and 0 < abs(value) <= MAX_INTEGER_EXPONENT:
            product = reduce(partial(builder.combine, "MUL"), [x] * int(abs(value)))
            return product if value > 0 else builder.combine("DIV", 1, product)
        is_defined = value % 1 != 0  # a negative base then has no real power either
    if not is_defined:
        return None
    return builder.combine("EXP", builder.combine("MUL", builder.combine("LOG", x), exponent))


def _compute_sign(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor:
    is_positive, is_negative = (builder.combine(name, inputs[0], 0) for name in ("GREATER", "LESS"))
    return builder.combine("SUB", *(builder.convert(mask, inputs[0].type) for mask in (is_positive, is_negative)))


def _normalize_response(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    """The sum of squares over adjacent channels is a convolution along them."""
    x, options = inputs[0], operator.options
    if x.type != "float32":
        return None
    rows = builder.reshape(builder.combine("MUL", x, x), [1, x.size // x.shape[-1], x.shape[-1], 1])
    weights = make_constant(np.full((1, 1, 2 * options["radius"] + 1, 1), options["alpha"]), "float32")
    bias = make_constant([options["bias"]], "float32")
    sums = builder.add("CONV_2D", [rows, weights, bias], rows.shape, "float32", strideH=1, strideW=1)
    return builder.combine("MUL", x, builder.reshape(builder.combine("POW", sums, -options["beta"]), x.shape))


def _multiply_slices(builder: GraphBuilder, operator: Operator, *inputs: Tensor) -> Tensor | None:
    x, axes = inputs
    assert axes.data is not None
    if sum(x.shape[axis] for axis in axes.data) > MAX_SLICE_COUNT:
        return None
    for axis in axes.data.tolist():
        factors = [builder.slice(x, {axis: range(index, index + 1)}) for index in range(x.shape[axis])]
        x = reduce(partial(builder.combine, "MUL"), factors)
    return builder.reshape(x, operator.outputs[0].shape)


SUBSTITUTIONS: dict[str, Substitution] = {
    "GATHER": gather_by_slicing,
    "LOCAL_RESPONSE_NORMALIZATION": _normalize_response,
    "POW": _compute_power,
    "REDUCE_PROD": _multiply_slices,
    "SIGN": _compute_sign,
}
