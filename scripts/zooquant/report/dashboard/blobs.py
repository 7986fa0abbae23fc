"""Compressed JSON values, which the page unpacks only when a view needs them."""

import base64
import zlib
from typing import Any

import orjson


class BlobStore:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, content: Any) -> int:
        """Returns the index by which `loadBlob` in data.js finds it."""
        self.lines.append(base64.b64encode(zlib.compress(serialize_json(content), 3)).decode())
        return len(self.lines) - 1


def serialize_json(content: Any) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
