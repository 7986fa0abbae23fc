"""Parses Paddle 3's JSON programs. Values have IDs but no names, so intermediates are named `<operator>_<id>`."""

import json
from typing import Any

from zooquant.errors import ZooError
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.paddle.program import Program, Variable

DTYPES = {"f16": "float16", "f32": "float32", "f64": "float64", "i8": "int8", "ui8": "uint8", "i16": "int16"}
DTYPES |= {"i32": "int32", "i64": "int64"}


def read_json(data: bytes) -> Program:
    try:
        ops = json.loads(data)["program"]["regions"][0]["blocks"][0]["ops"]
    except ValueError, LookupError, TypeError:
        raise ZooError("the file is truncated, or has another format") from None
    program, names = Program(), {0: ""}
    fetches = sorted((op for op in ops if op["#"] == "1.fetch"), key=lambda op: _parse_attributes(op)["col"])
    fetched = {op["I"][0]["%"]: _parse_attributes(op)["name"] for op in reversed(fetches)}
    program.outputs = [_parse_attributes(op)["name"] for op in fetches]
    for op in ops:
        if op["#"] == "p":
            names[op["O"]["%"]] = op["A"][3]
            program.parameters[op["A"][3]] = _parse_variable(op["O"])
            continue
        dialect, _, kind = op["#"].partition(".")
        # A trailing underscore marks an in-place operator.
        op_type, attributes = f"builtin.{kind}" if dialect == "0" else kind.removesuffix("_"), _parse_attributes(op)
        inputs = [names[operand["%"]] for operand in op["I"]]
        if op_type in ("data", "feed"):
            names[op["O"][0]["%"]] = attributes["name"]
            program.inputs[attributes["name"]] = _parse_variable(op["O"][0])
        elif op_type == "fetch":
            if inputs != [attributes["name"]]:
                program.nodes.append(SourceNode(attributes["name"], "assign", inputs, [attributes["name"]]))
        else:
            output_names = {result["%"]: fetched.get(result["%"], f"{kind}_{result['%']}") for result in op["O"]}
            names |= output_names
            program.nodes.append(
                SourceNode(
                    next(iter(output_names.values()), kind), op_type, inputs, [*output_names.values()], attributes
                )
            )
    return program


def _parse_attributes(op: dict[str, Any]) -> dict[str, Any]:
    return {attribute["N"]: _parse_value(attribute["AT"]) for attribute in op.get("A", [])}


def _parse_value(tagged: Any) -> Any:
    if "VD" in tagged:  # NaN and the infinities, which JSON lacks
        return float(tagged["VD"])
    data = tagged.get("D")
    if tagged["#"] == "1.a_scalar":  # [type, value]
        return data[1]
    return list(map(_parse_value, data)) if tagged["#"] == "0.a_array" else data


def _parse_variable(result: dict[str, Any]) -> Variable:
    element, dims = result["TT"]["D"][:2]
    kind = element["#"].removeprefix("0.t_")
    return Variable.from_dims(DTYPES.get(kind, kind), dims)
