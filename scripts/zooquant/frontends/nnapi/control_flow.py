"""IF and WHILE, whose branches, conditions and bodies are models of their own."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from zooquant.data.specs.cases import Case, Tensor
from zooquant.errors import ZooError
from zooquant.frontends.control_flow import ControlFlowBuilder, Function
from zooquant.frontends.nnapi.common import OPERATORS
from zooquant.frontends.tflite.cells import require_operands
from zooquant.ir.builder import Builder

MAX_ITERATIONS = 2**16
"""Android ends a loop with an error after a timeout. A count gives the same result on every machine."""


def _get_subgraphs(operands: Sequence[Tensor]) -> list[Case]:
    if not all(operand.subgraph for operand in operands):
        raise ZooError("a branch, condition or body is not a model")
    return [operand.subgraph for operand in operands if operand.subgraph]


@OPERATORS.register("IF")
def convert_if(
    builder: Builder, *inputs: ir.Value | None, operands: Sequence[Tensor], control_flow: ControlFlowBuilder,
    create_function: Callable[[Case], Function],
) -> Sequence[ir.Value]:  # fmt: skip
    condition, _, _, *arguments = require_operands(inputs)
    then_case, else_case = _get_subgraphs(operands[1:3])
    is_quantized = then_case.is_quantized or else_case.is_quantized
    return control_flow.build_if(
        condition, create_function(then_case), create_function(else_case), arguments, is_quantized
    )


@OPERATORS.register("WHILE")
def convert_while(
    builder: Builder, *inputs: ir.Value | None, operands: Sequence[Tensor], control_flow: ControlFlowBuilder,
    create_function: Callable[[Case], Function],
) -> Sequence[ir.Value]:  # fmt: skip
    """The body returns the leading variables; the others are invariant."""
    condition_case, body_case = _get_subgraphs(operands[:2])
    condition, update = create_function(condition_case), create_function(body_case)
    carried_count = len(body_case.select_tensors("output"))

    def body(variables: Sequence[ir.Value]) -> list[ir.Value]:
        return [*update(variables), *variables[carried_count:]]

    variables, has_ended = control_flow.unroll_loop(condition, body, require_operands(inputs)[2:])
    invariants = range(carried_count, len(variables))
    return variables if has_ended else control_flow.build_loop(condition, body, variables, invariants, MAX_ITERATIONS)
