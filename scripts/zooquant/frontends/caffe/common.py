"""The Caffe converter registry, and helpers that read layer fields.

A converter's keyword parameters are the fields of the layer's `*_param` block, plus `blobs` for its weights.
A repeated field that occurs once in the prototxt is passed as a scalar.
"""

from typing import Any

from zooquant.errors import ZooError
from zooquant.frontends.conversion import ConverterRegistry

OPERATORS = ConverterRegistry("caffe")


def as_list(field: Any) -> list[Any]:
    """Returns the values of a repeated field."""
    return [] if field is None else list(field) if isinstance(field, list | tuple) else [field]


def parse_enum(key: str, value: str | int, *names: str, first: int = 0) -> str:
    """Returns an enum member's name; `value` is its name or its number, counted from `first`."""
    name = dict[str | int, str](enumerate(names, first)).get(value, value)
    if name not in names:
        raise ZooError(f"unsupported attribute '{key}: {value}'")
    return str(name)


def expand_per_axis(shared: Any, height: int | None, width: int | None, default: int, count: int = 2) -> list[int]:
    """Expands a field such as `pad` to one value per axis. `height` and `width` (`pad_h`, `pad_w`) override it."""
    values = as_list(shared) or [default]
    if height or width:
        return [override if override is not None else values[0] for override in (height, width)]
    return values * count if len(values) == 1 else values
