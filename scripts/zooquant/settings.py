"""Validated settings from YAML files: config.yaml and target descriptions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from zooquant import sizes
from zooquant.errors import ZooError, format_suggestion, wrap_parse_errors


class Settings(BaseModel):
    """An immutable record that refuses unknown keys. A field's docstring is its description."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'{format_suggestion(str(key), cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Any, location: str) -> Self:
        """Validates `values`. An error names each invalid key by its dotted path, prefixed with `location`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = (
                f"{'.'.join([location, *map(str, detail['loc'])])}: {detail['msg'].removeprefix('Value error, ')}"
                for detail in error.errors()
            )
            raise ZooError("; ".join(messages)) from None


class _Loader(yaml.CSafeLoader):
    """Loads keys as strings (a model may be named `007` or `on`) and rejects duplicate keys.

    A number or date whose text would not round-trip, such as `010` or `1.10`, stays a string too; pydantic parses it
    for numeric fields.
    """

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float", ":timestamp")) and isinstance(node, yaml.ScalarNode):
            value = node.value if node.tag.endswith(":timestamp") else super().construct_object(node, deep)
            return value if str(value) == node.value else node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ZooError(f"line {key.start_mark.line + 1}: '{key.value}' is given twice")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def _check_size(file: BinaryIO) -> None:
    """Runs before construction: aliases expand exponentially, and deep nesting overflows the parser's stack."""
    total, anchors, open_collections = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(file, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            anchors[event.anchor] = sizes.MAX_YAML_VALUES  # an alias inside its own anchor is infinitely recursive
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchors[anchor] = total - start
        total += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > sizes.MAX_YAML_VALUES or len(open_collections) > sizes.MAX_YAML_DEPTH:
            raise ZooError(
                f"is over the limit of {sizes.MAX_YAML_VALUES:,} values, or of {sizes.MAX_YAML_DEPTH} levels"
            )


def read_yaml(path: str | Path) -> dict[str, Any]:
    with wrap_parse_errors(path, ValueError), open(path, "rb") as file:
        sizes.check_file_size(path, sizes.MAX_YAML_BYTES)
        _check_size(file)
        file.seek(0)
        content = yaml.load(file, _Loader) or {}
        if not isinstance(content, dict):
            raise ZooError("expected 'key: value' lines")
        return content


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Recursively merges `overrides` into a copy of `base`."""
    result = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_settings(base[key], value) if is_nested else value
    return result
