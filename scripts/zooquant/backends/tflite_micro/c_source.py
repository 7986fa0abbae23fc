"""C declarations of a .tflite file, of its operator resolver, and of golden inputs and outputs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from zooquant.backends.tflite_micro import GOLDEN_HEADER, GOLDEN_SOURCE, MODEL_HEADER, MODEL_SOURCE
from zooquant.data.signature import Array

VALUES_PER_LINE = 16
BYTE_LITERALS = [f"{value:#04x}" for value in range(256)]
C_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}
RESOLVER_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "ethos-u": "AddEthosU",
}
"""The methods of `MicroMutableOpResolver` that are not named after a builtin operator."""


@dataclass(frozen=True)
class GoldenTensor:
    symbol: str
    name: str
    values: Array


def to_identifier(name: str) -> str:
    identifier = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")
    return identifier if identifier[:1].isalpha() else f"model_{identifier}".rstrip("_")


def format_model(prefix: str, content: bytes, builtins: Sequence[str], customs: Sequence[str]) -> dict[str, str]:
    """The text of each file, by its name."""
    provided = [name for name in customs if name in RESOLVER_METHODS]
    methods = [RESOLVER_METHODS.get(name) or f"Add{name.title().replace('_', '')}" for name in (*builtins, *provided)]
    resolver = [
        "#ifdef __cplusplus",
        f"// Takes a tflite::MicroMutableOpResolver<{prefix.upper()}_OPERATOR_COUNT>.",
        *(f"// Also call AddCustom({_quote(name)}, ...)." for name in customs if name not in provided),
        "template <typename Resolver>",
        f"void {prefix}_register_operators(Resolver& resolver) {{",
        *(f"  resolver.{method}();" for method in methods),
        "}",
        "#endif",
    ]
    array = f"const unsigned char {prefix}_tflite[{prefix.upper()}_TFLITE_BYTES]"
    declarations = [
        f"#define {prefix.upper()}_TFLITE_BYTES {len(content)}",
        f"#define {prefix.upper()}_OPERATOR_COUNT {len(builtins) + len(customs)}",
        f"extern {array};",
    ]
    definition = _format_array(f"alignas(16) {array}", map(BYTE_LITERALS.__getitem__, content))
    return {
        MODEL_HEADER: _format_header(f"{prefix}_model", declarations, resolver),
        MODEL_SOURCE: f'#include <stdalign.h>\n\n#include "{MODEL_HEADER}"\n\n{definition}',
    }


def format_golden(prefix: str, tensors: Sequence[GoldenTensor]) -> dict[str, str]:
    declarations, definitions = [], [f'#include <math.h>\n\n#include "{GOLDEN_HEADER}"\n']
    for tensor in tensors:
        symbol, values = f"{prefix}_{tensor.symbol}", tensor.values
        c_type = C_TYPES.get(values.dtype.name, f"{values.dtype.name}_t")
        array = f"const {c_type} {symbol}[{max(values.size, 1)}]"  # C has no empty arrays
        declarations += [f"// {_quote(tensor.name)}, shape {list(values.shape)}", f"extern {array};"]
        definitions.append(_format_array(array, map(_format_number, values.ravel().tolist() or [0])))
    return {GOLDEN_HEADER: _format_header(f"{prefix}_golden", declarations), GOLDEN_SOURCE: "\n".join(definitions)}


def _format_header(name: str, declarations: Sequence[str], cpp_lines: Sequence[str] = ()) -> str:
    guard = f"{name.upper()}_H"
    blocks = [
        [f"#ifndef {guard}", f"#define {guard}"],
        ["#include <stdint.h>"],
        ["#ifdef __cplusplus", 'extern "C" {', "#endif"],
        declarations,
        ["#ifdef __cplusplus", "}", "#endif"],
        cpp_lines,
        ["#endif"],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _format_array(declaration: str, literals: Iterable[str]) -> str:
    lines = (f"  {', '.join(line)},\n" for line in batched(literals, VALUES_PER_LINE, strict=False))
    return f"{declaration} = {{\n{''.join(lines)}}};\n"


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value))
    return repr(value) if np.isfinite(value) else repr(value).upper().replace("INF", "INFINITY")


def _quote(text: str) -> str:
    """A string literal without a character that could end a line, a comment or the literal, or form a trigraph."""
    escaped = re.sub(rb"[^\w ./:;#@-]", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'
