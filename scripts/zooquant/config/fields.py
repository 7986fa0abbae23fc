"""Field types that accept the common YAML notations of a value."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt


def _parse_list(value: Any) -> Any:
    """A string such as `"1,2"`, or a scalar, becomes a list."""
    if isinstance(value, str):
        return re.split(r"\s*,\s*|\s+", value.strip("()[] "))
    return [value] if isinstance(value, int | float) else value


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


UserPath = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), AfterValidator(os.path.expanduser)]
# The input types are for the JSON Schema.
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar, json_schema_input_type=list[str | int] | str | int)]
UserPaths = Annotated[tuple[UserPath, ...], BeforeValidator(_wrap_scalar, json_schema_input_type=list[str] | str)]
Numbers = Annotated[
    tuple[float, ...], BeforeValidator(_parse_list, json_schema_input_type=list[float | str] | float | str)
]
Shape = Annotated[
    tuple[NonNegativeInt, ...], BeforeValidator(_parse_list, json_schema_input_type=list[int] | int | str)
]
Size = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda value: [value] * 2 if isinstance(value, int) else _parse_list(value), list[int] | int | str),
]
"""Height and width; one number is a square."""
