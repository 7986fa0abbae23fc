"""The JSON Schema of config.yaml, for editors."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import ModelSchema

from zooquant.config.sweep import ModelEntry
from zooquant.config.tables import ModelTable
from zooquant.config.zoo import EXTENSION_PREFIX, Config


class _DocstringSchemaGenerator(GenerateJsonSchema):
    """Adds the fields' docstrings. pydantic's own option would parse the source again in every job."""

    def model_schema(self, schema: ModelSchema) -> dict[str, Any]:
        properties_schema = super().model_schema(schema)
        for model in reversed(schema["cls"].__mro__):
            if model.__module__.startswith("zooquant.") and "__firstlineno__" in vars(model):  # not from create_model
                for pair in pairwise(ast.walk(ast.parse(inspect.getsource(model)))):
                    match pair:
                        case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                            properties_schema["properties"][key]["description"] = inspect.cleandoc(text)
        return properties_schema


def build_json_schema() -> dict[str, Any]:
    """`Config` leaves its entries untyped until `defaults` is merged in; the schema gives them their types."""
    entry = create_model("TableEntry", __base__=(ModelTable, ModelEntry))
    typed = create_model(
        "zooquant",
        __base__=Config,
        defaults=(ModelEntry | None, None),
        models=(dict[str, ModelEntry] | None, None),
        tables=(list[entry] | None, None),  # type: ignore[valid-type, arg-type]
    )
    schema = typed.model_json_schema(schema_generator=_DocstringSchemaGenerator)
    for definition in schema["$defs"].values():
        definition.pop("required", None)  # `defaults` may supply any key
    schema["patternProperties"] = {f"^{EXTENSION_PREFIX}": {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
