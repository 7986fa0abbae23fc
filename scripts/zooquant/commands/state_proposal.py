"""Proposes a model's `state` and `constants` keys, from the names and the computed shapes of its inputs and outputs."""

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from zooquant.frontends.decoder_cache import MASK_INPUT, POSITION_INPUT, find_growth_axis
from zooquant.frontends.inputs import DeclaredShape, is_dynamic
from zooquant.ir.graph import get_name, get_static_shape
from zooquant.ir.state import get_state_pairs

STATE_NAME = re.compile(r"state|hidden|cell|cache|past|memory|(^|[\W_])[hc]\d*($|[\W_])", re.IGNORECASE)
ROLE_WORDS = {"in", "input", "out", "output", "new", "next", "prev", "previous", "past", "present", "last", "n"}
SAMPLE_RATE_NAME = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)
COMMON_SAMPLE_RATE = 16000
CONTEXT_LENGTH = 64


def propose_constants(declared: Mapping[str, DeclaredShape]) -> dict[str, int]:
    scalars = (key for key, dims in declared.items() if dims is not None and list(dims) in ([], [1]))
    return dict.fromkeys(filter(SAMPLE_RATE_NAME.fullmatch, scalars), COMMON_SAMPLE_RATE)


def propose_decoder_shapes(declared: Mapping[str, DeclaredShape]) -> dict[str, tuple[int, ...]]:
    """For a decoder with a growing cache: one token per step, and a window of the earlier ones. Otherwise empty."""
    if not {MASK_INPUT, POSITION_INPUT} <= declared.keys() or not any("past" in key for key in declared):
        return {}
    lengths = {key: CONTEXT_LENGTH - 1 if "past" in key else 1 for key in declared} | {MASK_INPUT: CONTEXT_LENGTH}
    return {
        key: tuple(size or (lengths[key] if axis else 1) for axis, size in enumerate(dims))
        for key, dims in declared.items()
        if dims and is_dynamic(dims)
    }


def propose_state(graph: ir.Graph) -> dict[str, str]:
    """Each output has its input's shape, or is its grown cache. An input that several outputs fit gets none."""
    declared, pairs = {name for pair in get_state_pairs(graph) for name in pair[:2]}, dict[str, str]()
    for requires_same_name in (True, False):
        inputs = [x for x in graph.inputs if x.name not in declared and x.name not in pairs]
        outputs = [y for y in graph.outputs if y.name not in declared and y.name not in pairs.values()]
        matches = [
            (x, y) for x in inputs for y in outputs if _fits(graph, x, y) and _is_related(x, y, requires_same_name)
        ]
        for x, y in matches:
            if sum(x is other_x or y is other_y for other_x, other_y in matches) == 1:
                pairs[get_name(x)] = get_name(y)
    return pairs if len(pairs) + len(get_state_pairs(graph)) < len(graph.inputs) else {}


def describe_unpaired_state(graph: ir.Graph, pairs: Mapping[str, str]) -> Iterator[str]:
    paired = {*pairs, *(pair.input for pair in get_state_pairs(graph))}
    for x in graph.inputs if len(graph.inputs) > 1 else ():
        if x.name not in paired and STATE_NAME.search(get_name(x)):
            yield f"{get_name(x)!r} may be state, but no single output has its shape {list(get_static_shape(x) or ())}"


def _fits(graph: ir.Graph, x: ir.Value, y: ir.Value) -> bool:
    is_equal = (x.dtype, get_static_shape(x)) == (y.dtype, get_static_shape(y))
    return x is not y and (is_equal or find_growth_axis(graph, x, y) is not None)


def _is_related(x: ir.Value, y: ir.Value, requires_same_name: bool) -> bool:
    if not requires_same_name:
        return bool(STATE_NAME.search(get_name(x)))
    words = _list_words(get_name(x))
    return not all(map(str.isdigit, words)) and words == _list_words(get_name(y))


def _list_words(name: str) -> list[str]:
    """Without those that only tell the input from the output, as in `h0` and `hn`, or `state` and `stateN`."""
    name = re.sub(r"^([hc])[0n]$", r"\1", name.replace("key_values", ""))
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))
    return [word for word in words if word not in ROLE_WORDS]
