"""A schemaless parser for the protobuf text format, so that the layers of any fork parse."""

from contextlib import suppress
from typing import Any

from google.protobuf import text_format  # type: ignore[import-untyped, unused-ignore]

from zooquant.errors import ZooError

Message = dict[str, Any]
"""A field that occurs more than once is a list."""
CLOSING_DELIMITERS = {"{": "}", "<": ">"}
BOOLEANS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


def parse_prototxt(text: str) -> Message:
    try:
        return _parse_message(text_format.Tokenizer(text.split("\n")), "")
    except text_format.ParseError as error:
        raise ZooError(f"line {error.GetLine()} is not prototxt: {str(error).rpartition(': ')[2]}") from None


def _parse_message(tokens: Any, delimiter: str) -> Message:
    fields: dict[str, list[Any]] = {}
    while not tokens.TryConsume(delimiter):  # the token is empty at the end of the text
        if tokens.AtEnd():
            raise ZooError(f"unexpected end of file before '{delimiter}'; the file may be truncated")
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_parse_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_parse_value(tokens))
        tokens.TryConsume(",") or tokens.TryConsume(";")
    return {key: values[0] if len(values) == 1 else values for key, values in fields.items()}


def _parse_value(tokens: Any) -> Any:
    token = tokens.token
    if not token:
        raise ZooError("unexpected end of file before a field value; the file may be truncated")
    if token in CLOSING_DELIMITERS:
        tokens.NextToken()
        return _parse_message(tokens, CLOSING_DELIMITERS[token])
    if token[0] in "\"'":
        return tokens.ConsumeString()
    for read in (tokens.ConsumeInteger, tokens.ConsumeFloat) if token[0] in "+-.0123456789" else ():
        with suppress(text_format.ParseError):
            return read()
    return BOOLEANS.get(token, tokens.ConsumeIdentifier())
