"""The operands of the spec language. Public names follow Android's, and so its naming style."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from zooquant.data.specs.cases import Role, SymmPerChannelQuantParams, Tensor
from zooquant.errors import ZooError


class Operand:
    """`(name, "TYPE", "{2, 3}, scale, zero point", values)` or `(name, ("TYPE", [2, 3], scale, zero point), values)`.

    Names may repeat: an operand is known by its identity.
    """

    role: Role = "internal"
    model: Any = None
    """The `Model` that an operand of type SUBGRAPH refers to."""

    def __init__(
        self, name: str, kind: Any, *rest: Any, value: Any = None, extraParams: SymmPerChannelQuantParams | None = None
    ) -> None:
        rest = (*rest, value)
        if isinstance(kind, str):
            kind, rest = (kind, *_parse_shape(rest[0])), rest[1:]
        self.name, self.may_be_internal = name, True
        self.tensor = with_type(Tensor(self.role, kind[0], tuple(kind[1])), kind[0], *kind[2:])
        if extraParams:
            self.tensor = replace(self.tensor, channels=extraParams)
        if rest[0] is not None:
            self.tensor = self.tensor.with_values(rest[0])

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Self:
        """Operands are compared by identity, so a copy of an example's data must keep them."""
        return self

    def ShouldNeverBeInternal(self) -> Self:
        self.may_be_internal = False
        return self


class Internal(Operand):
    pass


class Input(Operand):
    role = "input"


class Output(Operand):
    role = "output"


class IgnoredOutput(Operand):
    role = "ignored"


class Parameter(Operand):
    """A constant operand. With None as its value, an omitted optional operand."""

    role = "constant"


def with_type(
    tensor: Tensor, kind: str, scale: float = 0, zero_point: int = 0, channels: SymmPerChannelQuantParams | None = None
) -> Tensor:
    return replace(tensor, type=kind, scale=float(scale), zero_point=int(zero_point), channels=channels)


def _make_constant_factory(kind: str) -> Callable[[str, Any], Parameter]:
    return lambda name, value: Parameter(name, (kind, [len(value)] if kind.startswith("TENSOR") else []), value)


CONSTANTS = {
    "Int32Scalar": _make_constant_factory("INT32"),
    "BoolScalar": _make_constant_factory("BOOL"),
    "Float16Scalar": _make_constant_factory("FLOAT16"),
    "Float32Scalar": _make_constant_factory("FLOAT32"),
    "Int32Vector": _make_constant_factory("TENSOR_INT32"),
    "Float32Vector": _make_constant_factory("TENSOR_FLOAT32"),
}


def as_operand(value: Any) -> Operand:
    """Wraps a Python value as a constant operand. The exact type decides, so 1 and 1.0 differ."""
    if isinstance(value, Operand):
        return value
    is_list = isinstance(value, list | tuple)
    for kind, prefix in ((int, "Int32"), (float, "Float32"), (bool, "Bool")):
        factory = CONSTANTS.get(prefix + ("Vector" if is_list else "Scalar"))
        if factory and all(type(item) is kind for item in (value if is_list else [value])):
            return factory("param", value)
    raise ZooError(f"{value!r:.60} is not an operand, a number, or a list of only integers or only floats")


def _parse_shape(text: str) -> tuple[Any, ...]:
    """Returns the dimensions, followed by the scale and the zero point if present."""
    found = re.search(r"\{([^}]*)\}(.*)", text or "{}", re.DOTALL)
    if not found:
        raise ZooError(f"'{text}' is not a shape such as '{{2, 3}}, 0.5, 128'")
    dims, numbers = ([part.strip() for part in group.split(",") if part.strip()] for group in found.groups())
    return [int(length) for length in dims], *(float(number.removesuffix("f")) for number in numbers)
