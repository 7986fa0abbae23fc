"""Reads a SavedModel's variables: an index file (a LevelDB table) with offsets into the data shards."""

import io
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from zooquant.data.signature import Array
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.frontends.tensorflow.messages import MESSAGES, decode_bytes

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_BYTES = 48


class Checkpoint:
    def __init__(self, index: Path) -> None:
        self.index = index
        with wrap_parse_errors(index, KeyError, ValueError):
            self.entries = dict(_iter_table_entries(index.read_bytes()))
            self.header = MESSAGES["BundleHeader"].FromString(self.entries[b""])
            if self.header.big_endian:
                raise ZooError("was written on a big-endian machine")

    def read_variable(self, key: bytes) -> Array:
        variable_name = key.decode(errors="replace")
        if key not in self.entries:
            raise ZooError(f"{self.index}: has no variable '{variable_name}'; does it belong to another model?")
        entry = MESSAGES["BundleEntry"].FromString(self.entries[key])
        path = self.index.with_suffix(f".data-{entry.shard:05}-of-{self.header.shards:05}")
        with wrap_parse_errors(path), open(path, "rb") as file:
            if entry.offset + entry.size > path.stat().st_size:
                raise ZooError(f"is truncated within variable '{variable_name}'")
            file.seek(entry.offset)
            data = file.read(entry.size)
            if _compute_masked_crc(data) != entry.crc:
                raise ZooError(
                    f"the variable '{variable_name}' has a wrong checksum: the file is damaged, or another model's"
                )
            return decode_bytes(data, entry.dtype, entry.shape)


def _iter_table_entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields (key, value) entries. The footer's second handle points to the index of the data blocks."""
    if not table.endswith(MAGIC):
        raise ZooError("is truncated, or is not a checkpoint index")
    footer = io.BytesIO(table[-FOOTER_BYTES:])
    _, _, start, size = (_read_varint(footer) for _ in range(4))
    for _, handle in _iter_block_entries(table, start, size):
        stream = io.BytesIO(handle)
        yield from _iter_block_entries(table, _read_varint(stream), _read_varint(stream))


def _iter_block_entries(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's entries. Keys are prefix-compressed; the restart offsets and their count follow."""
    block, end = table[start : start + size], start + size + 1
    if table[start + size : end] != b"\0" or _compute_masked_crc(table[start:end]) != int.from_bytes(
        table[end : end + 4], "little"
    ):
        raise ZooError("is damaged: a block has a wrong checksum, or is compressed")
    stream, key = io.BytesIO(block), b""
    while stream.tell() < size - 4 * (1 + int.from_bytes(block[-4:], "little")):
        shared, added, length = (_read_varint(stream) for _ in range(3))
        key = key[:shared] + stream.read(added)
        yield key, stream.read(length)


def _read_varint(stream: io.BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte & 127 | _read_varint(stream) << 7


def _compute_masked_crc(data: bytes) -> int:
    """LevelDB stores a CRC-32C rotated and shifted."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
