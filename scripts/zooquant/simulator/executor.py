"""Compiles a quantized model to a list of steps, and runs it."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.ir.graph import describe, get_constant, get_name, is_constant, is_float, iter_inputs
from zooquant.ir.state import get_state_pairs
from zooquant.simulator.fusion import create_fused_kernel
from zooquant.simulator.model import Layer, QuantizedModel
from zooquant.simulator.registry import INTEGER_OPERATORS, RECIPES, Kernel, KernelContext
from zooquant.simulator.replay import ReplayCache, is_replayable
from zooquant.simulator.schedule import Step, fuse_elementwise_chains, list_dead_keys
from zooquant.simulator.tracing import Tape, call_opaque


class Simulator:
    """Holds the tensors in the model's table as integers, and all others in their own type."""

    def __init__(self, model: QuantizedModel, output_names: Sequence[str] = ()) -> None:
        """`output_names` defaults to the graph's outputs."""
        self.model, self.graph, self.table, self.target = model, model.graph, model.table, model.target
        self.outputs = list(output_names or map(get_name, model.graph.outputs))
        self.constants: dict[Hashable, Any] = {"": None} | {
            get_name(value): get_constant(value) for value in model.graph.outputs if is_constant(value)
        }
        self._input_quantizers = {get_name(value): self._create_quantizer(value) for value in model.graph.inputs}
        float_nodes = [node for layer in model.layers if not model.get_kernel_context(layer) for node in layer.nodes]
        unrounded = map(get_name, model.float_unit.list_unrounded_values(model.graph, float_nodes))
        self._float_copies = {key: f"{key}\0float" for key in unrounded if key in self.table.activations}
        self.steps = [step for layer in model.layers for step in self.compile_layer(layer)]
        self._state_outputs = {pair.input: pair.output for pair in get_state_pairs(model.graph)}
        self._stored_state: Tensors = {}
        """By state input, the stored output of the last call."""
        self._converted_state = [
            key
            for key, output in self._state_outputs.items()
            if key in self._float_copies or self.table.activations.get(key) != self.table.activations.get(output)
        ]
        """The state inputs that are no copy of their output's bytes."""
        self._live_keys = {*self.outputs, *self._state_outputs.values()}
        self.dead_keys = list_dead_keys(self.steps, self._live_keys)
        """The tensors that can be freed after each step."""

    @cached_property
    def fused_schedule(self) -> list[tuple[Step, list[Hashable]]]:
        """The steps that compute the outputs only, each with its dead keys."""
        steps = fuse_elementwise_chains(self.steps, self.constants, self.table.activations, self._live_keys)
        return list(zip(steps, list_dead_keys(steps, self._live_keys), strict=True))

    def __call__(self, feeds: Tensors, keep_all: bool = False) -> Tensors:
        """The outputs as stored; with `keep_all`, every stored tensor."""
        if self._converted_state and self._stored_state:
            feeds = {key: self.state[key] for key in self._converted_state} | feeds
        if not keep_all and self.replays and (results := self.replays.replay(self._trace, feeds, self._stored_state)):
            outputs, self._stored_state = results
            return outputs
        tensors = self.constants | self._copy_stored_state() | self.quantize_inputs(feeds)
        run_steps(zip(self.steps, repeat(())) if keep_all else self.fused_schedule, tensors)
        self._stored_state = {key: tensors[output] for key, output in self._state_outputs.items()}
        return {key: tensors[key] for key in (self.stored_names if keep_all else self.outputs)}

    @cached_property
    def replays(self) -> ReplayCache | None:
        return ReplayCache() if is_replayable(self.graph) else None

    def _trace(self, tape: Tape, feeds: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        # Constant operands are traced too, so that a kernel may pad or broadcast them like any other.
        operands = {key for step in self.steps for key in step.inputs[: len(step.layer.operands)]}
        constants = {key: tape.wrap(x) if key in operands else x for key, x in self.constants.items()}
        tensors = constants | state | self.quantize_inputs(feeds, tape.trace)
        run_steps(self.fused_schedule, tensors, tape.trace)
        return {key: tensors[key] for key in self.outputs}, {key: tensors[y] for key, y in self._state_outputs.items()}

    @property
    def state(self) -> Tensors:
        """The real values of the state inputs that the next feeds lack."""
        return {key: self.dequantize(self._state_outputs[key], x) for key, x in self._copy_stored_state().items()}

    def _copy_stored_state(self) -> Tensors:
        """A replay overwrites the stored state, so nothing that is returned may be a view of it."""
        return {key: stored.copy("K") for key, stored in self._stored_state.items()}

    def quantize_inputs(self, feeds: Tensors, call: Callable[..., Array] = operator.call) -> Tensors:
        copies = {copy: feeds[key] for key, copy in self._float_copies.items() if key in feeds}
        quantizers = self._input_quantizers.items()
        return copies | {key: call(quantize, feeds[key]) for key, quantize in quantizers if key in feeds}

    @property
    def stored_names(self) -> list[str]:
        copies = set(self._float_copies.values())
        written = (key for step in self.steps for key in step.outputs if key not in copies)
        return list(dict.fromkeys([*self._input_quantizers, *written, *self.outputs]))

    def dequantize(self, key: str, tensor: Array) -> Array:
        """The real values of the stored tensor `key`."""
        return self.table.activations[key].dequantize(tensor) if key in self.table.activations else tensor

    def compile_layer(self, layer: Layer) -> Iterator[Step]:
        with wrap_parse_errors(describe(layer.node)):
            if context := self.model.get_kernel_context(layer):
                yield self._compile_integer_step(layer, context)
            else:
                yield from map(self._compile_float_step, layer.nodes)

    def _compile_integer_step(self, layer: Layer, context: KernelContext) -> Step:
        node = layer.node
        inputs: list[Hashable] = []
        for index, value in enumerate(node.inputs):
            inputs.append((get_name(node), index) if is_constant(value) else get_name(value))
            if is_constant(value):
                quantized = context.constants.get(index)
                self.constants[inputs[-1]] = quantized.values if quantized else get_constant(value)
        float_kernel = self.model.float_unit.create_quantized_kernel(context)
        bits = None if float_kernel else max(parameters.bits for parameters in context.inputs)
        kernel = float_kernel or create_integer_kernel(context)
        return Step(layer, kernel, inputs, list(map(get_name, layer.outputs)), bits)

    def _compile_float_step(self, node: ir.Node) -> Step:
        inputs = list(dict.fromkeys(get_name(value) for value in iter_inputs(node) if not is_constant(value)))
        compiled = self.model.float_unit.create_compiled_runner(node)
        run = compiled or self.model.float_unit.create_runner(node)
        sources = [self._float_copies.get(key, key) for key in inputs]
        loads = list(map(self._create_dequantizer, sources))
        stores = {get_name(value): self._create_quantizer(value) for value in node.outputs if value.name}
        copies = {key: self._float_copies[key] for key in stores if key in self._float_copies}

        def run_node(*tensors: Array) -> list[Array]:
            results = run(dict(zip(inputs, tensors, strict=True)))
            return [results[key] for key in stores]

        def run_step(*tensors: Array) -> list[Array]:
            real_inputs = (load(tensor) for load, tensor in zip(loads, tensors, strict=True))
            outputs = run_node(*real_inputs) if compiled else call_opaque(run_node, *real_inputs)
            results = dict(zip(stores, outputs, strict=True))
            return [*(store(results[key]) for key, store in stores.items()), *(results[key] for key in copies)]

        return Step(Layer(node, None), run_step, sources, [*stores, *copies.values()], None)

    def _create_quantizer(self, value: ir.Value) -> Callable[[Array], Array]:
        parameters = self.table.activations.get(get_name(value)) if is_float(value) else None
        return self.model.float_unit.create_quantizer(parameters, value) if parameters else lambda x: x

    def _create_dequantizer(self, key: str) -> Callable[[Array], Array]:
        parameters = self.table.activations.get(key)
        return self.model.float_unit.create_dequantizer(parameters) if parameters else lambda x: x


def run_steps(
    schedule: Iterable[tuple[Step, Sequence[Hashable]]],
    tensors: dict[Hashable, Any],
    call: Callable[..., Any] = operator.call,
) -> None:
    """Adds each step's outputs to `tensors`, and deletes its dead keys."""
    read = tensors.__getitem__
    for step, dead_keys in schedule:
        try:
            results = call(step.kernel, *map(read, step.inputs))
        except (ValueError, IndexError) as error:  # invalid shapes or indices that depend on the data
            raise ZooError(f"{describe(step.layer.node)}: {error}") from error
        if isinstance(results, (list, tuple)):
            tensors.update(zip(step.outputs, results, strict=True))
        else:
            tensors[step.outputs[0]] = results
        for key in dead_keys:
            del tensors[key]


def create_integer_kernel(context: KernelContext) -> Kernel:
    op_type, target = context.node.op_type, context.target
    if (recipe := target.recipes.get(op_type)) and (op_type, recipe) not in RECIPES:
        raise ZooError(f"target '{target.name}' names the unknown recipe '{recipe}'")
    return create_fused_kernel(
        RECIPES[op_type, recipe] if recipe else INTEGER_OPERATORS[op_type].create_kernel, context
    )
