"""Resource variables and variable tensors. Each one that the model updates becomes a state input and output."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import StateOrigin
from zooquant.errors import ZooError
from zooquant.frontends.tflite.annotation import reinterpret_value
from zooquant.frontends.tflite.common import OPERATORS, get_int_list
from zooquant.frontends.tflite.file import Tensor
from zooquant.ir.annotations import annotate, find_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name, get_static_shape
from zooquant.ir.state import declare_state


class Variables:
    """The value of each variable, by name, at the point that the conversion has reached."""

    def __init__(self, builder: Builder, updated_names: Collection[str]) -> None:
        """`updated_names` are assigned after the initialization. The other variables are constants."""
        self.builder, self.graph, self.updated_names = builder, builder.graph, updated_names
        self.initial_values: dict[str, ir.Value] = {}
        self.values: dict[str, ir.Value] = {}
        self.handles: list[str] = []
        """A handle is a constant index into this list."""
        self._inputs: dict[str, tuple[ir.Value, StateOrigin]] = {}

    def read(self, name: str, input_name: str = "") -> ir.Value:
        """The first read of an updated variable adds the state input `input_name`."""
        if name in self.values:
            return self.values[name]
        if (initial := self.initial_values.get(name)) is None:
            raise ZooError(f"variable '{name}' has no initial value")
        if name not in self.updated_names:
            return initial
        shape, key = ir.Shape(get_static_shape(initial) or ()), input_name or self.builder.make_unique_name(name)
        self.values[name] = value = ir.Value(name=key, type=initial.type, shape=shape)
        self.graph.inputs.append(annotate(value, quant) if (quant := find_parameters(initial)) else value)
        self._inputs[name] = value, "resource_variable" if name in self.handles else "variable_tensor"
        return value

    def finish_initialization(self) -> None:
        if unknown := [name for name, value in self.values.items() if get_constant(value) is None]:
            raise ZooError(f"the initial value of variable '{unknown[0]}' is not a constant")
        self.initial_values, self.values = self.initial_values | self.values, {}

    def get_handle_name(self, handle: ir.Value) -> str:
        return self.handles[get_int_list(handle)[0]]

    def declare_states(self) -> None:
        """Adds each state's next value to the graph's outputs."""
        for name, (state, origin) in self._inputs.items():
            self.builder.scope, quant = f"{name}#next", find_parameters(state)
            value = reinterpret_value(self.builder, self.values[name], quant)
            if value.is_graph_input() or value.is_graph_output():
                value = self.builder.op("Identity", value)
            self.graph.outputs.append(annotate(value, quant) if quant else value)
            initial = get_constant(self.initial_values[name])
            declare_state(self.graph, get_name(state), get_name(value), initial, origin)


@OPERATORS.register("VAR_HANDLE")
def convert_variable_handle(builder: Builder, *, name: str, variables: Variables) -> ir.Value:
    if name not in variables.handles:
        variables.handles.append(name)
    return builder.constant(np.int32(variables.handles.index(name)))


@OPERATORS.register("READ_VARIABLE")
def convert_read_variable(builder: Builder, handle: ir.Value, *, result: Tensor, variables: Variables) -> ir.Value:
    """A variable that was never assigned holds zeros, as in TFLite Micro."""
    name = variables.get_handle_name(handle)
    if name not in variables.initial_values and name not in variables.values:
        shape = [length or 1 for length in result.shape or ()]
        zeros = builder.constant(np.zeros(shape, np.float32 if result.quant else result.dtype))
        variables.initial_values[name] = annotate(zeros, result.quant) if result.quant else zeros
    is_copy = find_parameters(variables.initial_values.get(name)) == result.quant
    return reinterpret_value(builder, variables.read(name, builder.scope if is_copy else ""), result.quant)


@OPERATORS.register("ASSIGN_VARIABLE")
def convert_assign_variable(
    builder: Builder, handle: ir.Value, value: ir.Value, *, variables: Variables
) -> Sequence[ir.Value]:
    variables.values[variables.get_handle_name(handle)] = value
    return []
