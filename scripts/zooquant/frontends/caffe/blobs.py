"""The weights in a caffemodel, checked against the shapes that the prototxt implies."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zooquant.config.weight_files import RANDOM
from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.frontends.protobuf import declare_messages

MESSAGES = declare_messages(
    Net="repeated V1Layer layers = 2; repeated Layer layer = 100",
    V1Layer="string name = 4; repeated Blob blobs = 6",
    Layer="string name = 1; repeated Blob blobs = 7",
    Blob="""int32 num = 1; int32 channels = 2; int32 height = 3; int32 width = 4; repeated float data = 5;
        Shape shape = 7; repeated double double_data = 8; int32 raw_data_type = 10; bytes raw_data = 12""",
    Shape="repeated int64 dim = 1",
)
RAW_TYPES = ("<f8", "<f4", "<f2")  # NVIDIA's fork, and the half-precision models of OpenCV


class Blobs:
    """One layer's weights, which its converter reads in order."""

    def __init__(self, file: str, stored: Sequence[Any]) -> None:
        self.file, self.stored, self.read_count = file, stored, 0

    @property
    def unread_count(self) -> int:
        return len(self.stored) - self.read_count

    def read_next(self, *shape: int, mean: float = 0) -> Array:
        """Returns the next blob. `mean` applies only to random weights."""
        if not self.stored and not Path(self.file).exists():
            raise ZooError(f"{self.file}: no such file; name the caffemodel under 'weights'")
        if not self.stored:
            raise ZooError(f"{self.file} has no weights for this layer: it is truncated, or belongs to another model")
        if not self.unread_count:
            raise ZooError(self.describe_mismatch(f"{self.read_count} blobs", "more"))
        blob = self.stored[self.read_count]
        self.read_count += 1
        if blob.raw_data:
            values = np.frombuffer(blob.raw_data, RAW_TYPES[blob.raw_data_type]).astype(np.float32)
        else:
            values = np.array(blob.double_data or blob.data, np.float32)
        stored_shape = (
            list(blob.shape.dim) if blob.HasField("shape") else [blob.num, blob.channels, blob.height, blob.width]
        )
        # Older files pad every shape to rank 4.
        if values.size != math.prod(shape) or (
            any(stored_shape) and _squeeze_shape(stored_shape) != _squeeze_shape(shape)
        ):
            raise ZooError(self.describe_mismatch(f"{values.size} weights of shape {stored_shape}", list(shape)))
        return values.reshape(shape)

    def describe_mismatch(self, found: str, expected: object) -> str:
        return f"{self.file} does not match the prototxt: it has {found} for this layer, which needs {expected}"


class RandomBlobs(Blobs):
    """Random weights, seeded by the layer name and scaled so that activations neither vanish nor explode."""

    def __init__(self, layer: str) -> None:
        super().__init__(RANDOM, [])
        self.generator = np.random.default_rng(zlib.crc32(layer.encode()))

    def read_next(self, *shape: int, mean: float = 0) -> Array:
        width = math.sqrt(12 / math.prod(shape[1:])) if len(shape) > 1 else 0.2
        return np.asarray((self.generator.random(shape, np.float32) - 0.5) * width + mean, np.float32)


class Caffemodel:
    def __init__(self, file: str) -> None:
        self.file, net = file, MESSAGES["Net"]()
        if file != RANDOM and Path(file).exists():
            data = Path(file).read_bytes()
            try:
                net.ParseFromString(data)
            except Exception:
                raise ZooError(f"{file} is truncated, or is not a caffemodel") from None
        self.layers = {layer.name: layer.blobs for layer in (*net.layers, *net.layer) if layer.blobs}

    def get_blobs(self, layer: str) -> Blobs:
        return RandomBlobs(layer) if self.file == RANDOM else Blobs(self.file, self.layers.get(layer, []))


def _squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]
