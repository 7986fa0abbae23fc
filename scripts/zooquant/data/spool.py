"""Moves a large set of tensors from memory to a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Mapping

from zooquant.data.signature import Array, Tensors

MAX_HELD_BYTES = 2**28


def spool_tensors(tensors: Tensors) -> Mapping[str, Array]:
    """The caller must drop its own reference to `tensors`."""
    is_large = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values()) > MAX_HELD_BYTES
    return _SpooledTensors(tensors) if is_large else tensors


class _SpooledTensors(Mapping[str, Array]):
    def __init__(self, tensors: Tensors) -> None:
        self._file, self._offsets = tempfile.TemporaryFile(), dict[str, int]()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for key, tensor in tensors.items():
            self._offsets[key] = self._file.tell()
            pickle.dump(tensor, self._file)
        self._file.flush()  # a forked child must not inherit buffered data

    def __getitem__(self, key: str) -> Array:
        self._file.seek(self._offsets[key])
        tensor: Array = pickle.load(self._file)
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
