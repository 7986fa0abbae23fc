"""Simulates variants of one model on fixed inputs, and recomputes only what a variant changes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from zooquant.data.signature import Array, Tensors
from zooquant.errors import wrap_parse_errors
from zooquant.ir.graph import describe, get_name, iter_inputs
from zooquant.ir.table import QuantizedConstant
from zooquant.ir.weights import has_weights
from zooquant.simulator.executor import Simulator, create_integer_kernel
from zooquant.simulator.model import Layer, QuantizedModel
from zooquant.simulator.registry import KernelContext
from zooquant.simulator.schedule import Step

type StoredTensors = dict[Hashable, Any]
type ConstantAdjustment = Callable[[KernelContext, Sequence[Array]], KernelContext]
"""Changes the constants of a layer with weights, given its stored input for each batch."""


class VariantRunner:
    """Holds every tensor of `model` for each of `batches`, which must include any state inputs."""

    def __init__(
        self,
        model: QuantizedModel,
        output_names: Sequence[str],
        batches: Sequence[Tensors],
        adjust_constants: ConstantAdjustment | None = None,
    ) -> None:
        self._base, self._batches = _SharingSimulator(model, output_names, None), batches
        self._adjust_constants = adjust_constants
        self._stored = self._run_steps(self._base, [{} for _ in batches])

    def run_variant(self, model: QuantizedModel) -> Iterator[Tensors]:
        """The real outputs for each batch. Nodes and tensors correspond to the base model's by name."""
        simulator = _SharingSimulator(model, self._base.outputs, self._base)
        for tensors in self._run_steps(simulator, self._stored):
            yield {key: simulator.dequantize(key, tensors[key]) for key in simulator.outputs}

    def _run_steps(self, simulator: _SharingSimulator, base_tensors: Sequence[StoredTensors]) -> list[StoredTensors]:
        base, activations = simulator.base, simulator.table.activations
        changed: set[Hashable] = {
            key for key in self._batches[0] if not base or activations.get(key) != base.table.activations.get(key)
        }
        live = [
            stored | simulator.constants | simulator.quantize_inputs(feeds)
            for stored, feeds in zip(base_tensors, self._batches, strict=True)
        ]
        for step, dead_keys in zip(simulator.steps, simulator.dead_keys, strict=True):
            if id(step) not in simulator.shared_step_ids or not changed.isdisjoint(step.inputs):
                self._run_step(simulator, step, live)
                changed.update(step.outputs)
            for tensors, key in product(live, dead_keys if base else ()):
                del tensors[key]
        return live

    def _run_step(self, simulator: Simulator, step: Step, live: Sequence[StoredTensors]) -> None:
        kernel, node, constants = step.kernel, step.layer.node, {}
        if self._adjust_constants and has_weights(node) and (context := simulator.model.get_kernel_context(step.layer)):
            context = self._adjust_constants(context, [tensors[step.inputs[0]] for tensors in live])
            kernel = create_integer_kernel(context)
            constants = {step.inputs[index]: constant.values for index, constant in context.constants.items()}
        for tensors in live:
            tensors.update(constants)
            with wrap_parse_errors(describe(node), IndexError, ValueError):
                results = kernel(*(tensors[key] for key in step.inputs))
            tensors.update(zip(step.outputs, [results] if isinstance(results, np.ndarray) else results, strict=True))


class _SharingSimulator(Simulator):
    """Takes the compiled steps of `base` for the layers that are equal in both."""

    def __init__(self, model: QuantizedModel, output_names: Sequence[str], base: _SharingSimulator | None) -> None:
        self.base, self.compiled = base, dict[Hashable, tuple[Mapping[int, QuantizedConstant], list[Step]]]()
        self.shared_step_ids: set[int] = set()
        super().__init__(model, output_names)

    def compile_layer(self, layer: Layer) -> Iterator[Step]:
        context = self.model.get_kernel_context(layer)
        constants = context.constants if context else {}
        names = [get_name(value) for node in layer.nodes for value in (*iter_inputs(node), *node.outputs)]
        key = bool(context), *((name, self.table.activations.get(name), name in self._float_copies) for name in names)
        if self.base and (match := self.base.compiled.get(key)) and _are_equal(match[0], constants):
            steps, known = match[1], self.base.constants
            self.constants |= {name: known[name] for step in steps for name in step.inputs if name in known}
            self.shared_step_ids.update(map(id, steps))
        else:
            steps = list(super().compile_layer(layer))
        self.compiled[key] = constants, steps
        yield from steps


def _are_equal(first: Mapping[int, QuantizedConstant], second: Mapping[int, QuantizedConstant]) -> bool:
    return first.keys() == second.keys() and all(
        a is b
        or (a.zero_point == b.zero_point and np.array_equal(a.scale, b.scale) and np.array_equal(a.values, b.values))
        for a, b in ((first[index], second[index]) for index in first)
    )
