"""The programs of Paddle 1 and 2: `__model__` and `.pdmodel`."""

from typing import Any

from zooquant.errors import ZooError
from zooquant.frontends.paddle.legacy import upgrade_operator
from zooquant.frontends.paddle.program import DTYPES, Program, Variable
from zooquant.frontends.protobuf import declare_messages

MESSAGES = declare_messages(
    Program="repeated Block blocks = 1",
    Block="int32 idx = 1; int32 parent_idx = 2; repeated Var vars = 3; repeated Op ops = 4",
    Op="repeated Slot inputs = 1; repeated Slot outputs = 2; string type = 3; repeated Attr attrs = 4",
    Slot="string parameter = 1; repeated string arguments = 2",
    Attr="""string name = 1; int32 type = 2; int32 i = 3; float f = 4; string s = 5; repeated int32 ints = 6;
        repeated float floats = 7; repeated string strings = 8; bool b = 10; repeated bool bools = 11;
        int32 block_idx = 12; int64 l = 13; repeated int32 blocks_idx = 14; repeated int64 longs = 15;
        repeated double float64s = 16; string var_name = 17; repeated string vars_name = 18; double float64 = 19;
        Scalar scalar = 20; repeated Scalar scalars = 21""",
    Scalar="bool b = 2; int64 i = 3; double r = 4",
    Var="string name = 1; VarType type = 2; bool persistable = 3",
    VarType="int32 type = 1; LodTensor lod_tensor = 3",
    LodTensor="Tensor tensor = 1",
    Tensor="int32 data_type = 1; repeated int64 dims = 2",
)
FIELDS = [field.name for field in MESSAGES["Attr"].DESCRIPTOR.fields[2:]]
"""An attribute's `type` is an index into this list."""
DENSE_TENSOR = 7


def read_protobuf(data: bytes) -> Program:
    try:
        block = MESSAGES["Program"].FromString(data).blocks[0]
    except Exception:
        raise ZooError("the file is truncated, or has another format") from None
    dense = [var for var in block.vars if var.type.type == DENSE_TENSOR]
    variables = {var.name: parse_variable(var.type.lod_tensor.tensor) for var in dense}
    program = Program(parameters={var.name: variables[var.name] for var in dense if var.persistable})
    feeds, fetches = {}, {}
    for op in block.ops:
        inputs, outputs = (
            {s.parameter: list(s.arguments) for s in slots if s.arguments} for slots in (op.inputs, op.outputs)
        )
        attributes = {
            attribute.name: _parse_attribute(attribute) for attribute in op.attrs if attribute.name != "op_callstack"
        }
        if not all(isinstance(key, str) for key in (op.type, *attributes, *inputs, *outputs)):
            raise ZooError("an operator has a name that is not UTF-8")
        if op.type == "feed":
            feeds[attributes["col"]] = outputs["Out"][0]
        elif op.type == "fetch":
            fetches[attributes["col"]] = inputs["X"][0]
        else:
            program.nodes += upgrade_operator(op.type, inputs, outputs, attributes, variables)
    if not fetches:
        raise ZooError("the program has no fetch operator: export it with save_inference_model or jit.save")
    program.inputs = {feeds[column]: variables[feeds[column]] for column in sorted(feeds)}
    program.outputs = [fetches[column] for column in sorted(fetches)]
    return program


def parse_variable(tensor: Any) -> Variable:
    return Variable.from_dims(DTYPES.get(tensor.data_type, f"type {tensor.data_type}"), tensor.dims)


def _parse_attribute(attribute: Any) -> Any:
    field = FIELDS[attribute.type]
    value = getattr(attribute, field)
    if field.startswith("scalar"):
        numbers = [scalar.r or scalar.i or scalar.b for scalar in (value if field == "scalars" else [value])]
        return numbers if field == "scalars" else numbers[0]
    return value if isinstance(value, int | float | str) else list(value)
