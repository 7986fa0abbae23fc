"""Compares the simulation with tensors that a board or another tool dumped."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from zooquant.data.signature import Array, Tensors
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.ir.graph import get_static_shape, to_source_layout
from zooquant.ir.vendor_names import match_names
from zooquant.simulator.executor import Simulator


def find_first_difference(path: str, simulator: Simulator, feeds: Tensors) -> tuple[str | None, str]:
    """Returns a message on the first tensor that differs, if any, and a note on how many were compared.

    The simulation runs on the dump's own inputs, or else on `feeds`.
    """
    with wrap_parse_errors(path, ValueError):
        dump = _read_dump(path, simulator.graph)
        if not set(dump) & set(simulator.stored_names) - set(feeds):
            raise ZooError("it names none of the tensors that this target stores")
        dumped_inputs = {key: _convert_to_input(simulator, key, dump[key], feeds[key]) for key in feeds if key in dump}
    tensors, values = (
        simulator(feeds | dumped_inputs, keep_all=True),
        ir.convenience.create_value_mapping(simulator.graph),
    )
    common = [key for key in tensors if key in dump and key not in feeds]
    messages = (
        f"'{key}' {message}"
        for key in common
        if (message := _describe_difference(simulator, values[key], tensors[key], dump[key]))
    )
    first = next(messages, None)
    note = f"{path} has {len(common)} of the {len(tensors) - len(feeds)} tensors that are computed"
    return first and f"against {path}, {first}", note


def _read_dump(path: str, graph: ir.Graph) -> Tensors:
    """Returns the tensors under the graph's names. A cvimodel names its outputs after their casts, with `_f32`."""
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        dump_keys = {key.removesuffix("_f32"): key for key in arrays} | {key: key for key in arrays}
        return {tensor: arrays[dump_keys[key]] for tensor, key in match_names(graph, dump_keys).items()}


def _convert_to_input(simulator: Simulator, key: str, dumped: Array, template: Array) -> Array:
    if dumped.size != template.size or (dumped.shape != template.shape and dumped.ndim == template.ndim):
        raise ZooError(f"its input '{key}' has shape {list(dumped.shape)} instead of {list(template.shape)}")
    real = simulator.dequantize(key, dumped) if dumped.dtype.kind in "iu" else dumped
    return real.astype(template.dtype).reshape(template.shape)


def _describe_difference(simulator: Simulator, value: ir.Value, simulated: Array, dumped: Array) -> str | None:
    layouts = [layout for layout in (to_source_layout(value, simulated), simulated) if layout.shape == dumped.shape]
    layouts = layouts or [to_source_layout(value, simulated)]
    if np.squeeze(dumped).shape not in (np.squeeze(layouts[0]).shape, (simulated.size,)):
        return f"has shape {list(get_static_shape(value) or simulated.shape)} here and {list(dumped.shape)} there"
    counts = [
        (int(np.count_nonzero(~(errors <= tolerance))), float(errors.max(initial=0)), unit)
        for layout in layouts
        for errors, tolerance, unit in _compute_errors(simulator, value, layout.ravel(), dumped.ravel())
    ]
    count, largest, unit = min(counts)
    return f"differs in {count} of {simulated.size} values, by up to {largest:.3g}{unit}" if count else None


def _compute_errors(
    simulator: Simulator, value: ir.Value, simulated: Array, dumped: Array
) -> Iterator[tuple[Array, float, str]]:
    """Yields the errors, their tolerance and their unit for each interpretation of `dumped`: stored or real values."""
    parameters, unit = simulator.table.activations.get(value.name or ""), simulator.model.float_unit
    is_16_bit = unit.bits == 16
    if is_16_bit and dumped.dtype == np.uint16:
        dumped = (dumped.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        errors = np.where(dumped == simulated, 0, np.abs(dumped.astype(np.float64) - simulated))
    if parameters is None:
        peak = np.abs(simulated[np.isfinite(simulated)]).max(initial=0) if simulated.dtype.kind == "f" else 0
        yield errors, unit.tolerance * peak, ""
        return
    if np.array_equal(dumped, np.rint(dumped)):
        yield errors, 0, " steps"
    if dumped.dtype.kind == "f":
        yield np.abs(dumped.astype(np.float64) / parameters.scale + parameters.zero_point - simulated), 0.501, " steps"
        if is_16_bit:  # after the chip's cast from integers, or before its cast to them
            yield np.abs(dumped - unit.create_dequantizer(parameters)(simulated)) / parameters.scale, 0, " steps"
            stored = unit.create_quantizer(parameters, value)(dumped.astype(np.float32))
            yield np.abs(stored.astype(np.float64) - simulated), 0, " steps"
