"""The simulator's steps: when their tensors can be freed, and which of them collapse into one lookup table."""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir.graph import get_static_shape
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.simulator.conversions import enumerate_values
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.model import Layer
from zooquant.simulator.registry import Kernel

ELEMENTWISE = {*LOOKUP_TABLE_ACTIVATIONS, "Add", "Div", "Identity", "Max", "Min", "Mul", "PRelu", "Sub"}
MIN_FUSED_SIZE = 256  # elements; a smaller tensor is faster to compute than its table


@dataclass(frozen=True)
class Step:
    layer: Layer
    """Its `operator` is None unless the layer is quantized."""
    kernel: Kernel
    inputs: Sequence[Hashable]
    """Tensor names, and keys of the simulator's constants."""
    outputs: Sequence[str]
    bits: int | None
    """The widest operand of an integer kernel; None if the step runs in float."""


def list_dead_keys(steps: Sequence[Step], live_keys: Container[Hashable]) -> list[list[Hashable]]:
    """For each step, the tensors that no later step reads, except `live_keys`."""
    last_use = {key: index for index, step in enumerate(steps) for key in (*step.outputs, *step.inputs)}
    dead_keys: list[list[Hashable]] = [[] for _ in steps]
    for key, index in last_use.items():
        if key not in live_keys:
            dead_keys[index].append(key)
    return dead_keys


def fuse_elementwise_chains(
    steps: Sequence[Step],
    constants: Mapping[Hashable, Any],
    activations: Mapping[str, QuantizationParameters],
    live_keys: set[str],
) -> list[Step]:
    """Replace elementwise steps that depend on one tensor only, such as x * Sigmoid(x), by a lookup in that tensor.

    The steps' own kernels fill the table, so results are unchanged. Unread intermediate steps are dropped.
    """
    tables: dict[Hashable, tuple[str, Array]] = {}
    """By tensor, the source tensor of which it is a function, and its value for every value of the source."""
    fused: list[Step] = []
    for step in steps:
        names = [str(key) for key in step.inputs if key not in constants]
        sources = {tables[name][0] if name in tables else name for name in names}
        if len(sources) != 1 or not _is_elementwise(step, constants) or (source := sources.pop()) not in activations:
            fused.append(step)
            continue
        values = {name: tables[name][1] if name in tables else enumerate_values(activations[source]) for name in names}
        table = np.ravel(
            step.kernel(*(constants[key] if key in constants else values[str(key)] for key in step.inputs))
        )
        tables[step.outputs[0]] = source, table
        is_faster = set(names) != {source} or (len(step.inputs) > 1 and table.nbytes == 256)
        fused.append(replace(step, kernel=partial(look_up, table), inputs=[source]) if is_faster else step)
    read_keys: set[Hashable] = {*live_keys}
    kept: list[Step] = []
    for step in reversed(fused):
        if step.outputs[0] in read_keys or step.outputs[0] not in tables:
            read_keys.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _is_elementwise(step: Step, constants: Mapping[Hashable, Any]) -> bool:
    """Whether `step` is an elementwise integer kernel on a large tensor, with scalar constants only."""
    if step.bits is None or step.layer.node.op_type not in ELEMENTWISE:
        return False
    shapes = {get_static_shape(value) or () for value in step.layer.tensors}
    has_scalars = all(np.size(constants[key]) == 1 for key in step.inputs if key in constants)
    return has_scalars and len(shapes) == 1 and math.prod(shapes.pop()) >= MIN_FUSED_SIZE
