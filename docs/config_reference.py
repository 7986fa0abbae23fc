"""Regenerates the key tables at the end of config.md from the typed config: `python docs/config_reference.py`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- The rest of this page is written by docs/config_reference.py, from the fields' docstrings. -->\n"

type Schema = dict[str, Any]


def render_page() -> str:
    from zooquant.config.schema import build_json_schema
    from zooquant.config.tables import ModelTable

    schema = build_json_schema()
    definitions = schema["$defs"]
    table_keys = {key: definitions["TableEntry"]["properties"][key] for key in ModelTable.model_fields}
    visited = {"ModelEntry", "ModelSource", "TableEntry"}  # the keys of `reference` are among those of a model
    sections = [
        *_render_sections("Model keys", "", definitions["ModelEntry"]["properties"], definitions, visited),
        *_render_sections("Top-level keys", "", schema["properties"], definitions, visited),
        *_render_sections("`tables`", "tables.", table_keys, definitions, visited),
    ]
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "".join(sections)


def _render_sections(title: str, prefix: str, keys: Schema, definitions: Schema, visited: set[str]) -> Iterator[str]:
    """One table for `keys`, then one for each nested mapping that is not in `visited`."""
    yield f"\n### {title}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n"
    for key, field in keys.items():
        if "description" not in field:
            raise ValueError(f"the config key {prefix}{key} has no docstring")
        choices = [f"`{choice}`" for node in _walk(field) for choice in node.get("enum", ())]
        meaning = " ".join(field["description"].split()) + (f" One of {', '.join(choices)}." if choices else "")
        yield f"| `{key}` | {_format_default(field.get('default'))} | {meaning} |\n"
    for key, field in keys.items():
        for name in (node["$ref"].rpartition("/")[2] for node in _walk(field) if "$ref" in node):
            if name not in visited:
                visited.add(name)
                nested_keys = definitions[name]["properties"]
                yield from _render_sections(f"`{prefix}{key}`", f"{prefix}{key}.", nested_keys, definitions, visited)


def _walk(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for child in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
            yield from _walk(child)


def _format_default(value: object) -> str:
    if value is None or value == [] or isinstance(value, dict):
        return ""
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.parents[1] / "scripts"))
    PAGE.write_text(render_page(), encoding="utf-8")
