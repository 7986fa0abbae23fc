"""Small images of the worst samples, as the model received them."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from zooquant.data.samples import INDEX_FILE, Samples
from zooquant.data.signature import Array
from zooquant.report.history import Result, RowKey
from zooquant.workflow.rows import Row

MAX_SIDE = 96
MIN_SIDE = 8  # a smaller array is not taken for an image
CHANNEL_COUNTS = (1, 3)


def add_thumbnails(results: Mapping[RowKey, Result], rows: Sequence[Row]) -> None:
    """Sets `image` to a data URL in each of the `worst_samples` whose first input is an image."""
    for row in rows:
        worst_samples = results.get(row.key, {}).get("worst_samples")
        if not (worst_samples and row.samples and Path(row.samples, INDEX_FILE).exists()):
            continue
        samples = Samples(row.samples)
        indices = {str(sample): samples.get_rows(index)[0] for index, sample in enumerate(samples.index.samples)}
        is_bgr = bool(row.model.preprocess and row.model.preprocess.order == "bgr")
        for sample in (sample for sample in worst_samples if sample["sample"] in indices):
            sample["image"] = _encode_image(np.asarray(samples.map_arrays()[0][indices[sample["sample"]]]), is_bgr)


def _encode_image(values: Array, is_bgr: bool) -> str | None:
    values = np.atleast_3d(values.squeeze())
    if values.ndim == 3 and values.shape[-1] not in CHANNEL_COUNTS:
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or values.shape[-1] not in CHANNEL_COUNTS or min(values.shape[:2]) < MIN_SIDE:
        return None
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        values = np.interp(values, (values.min(), values.max()), (0, 255)).astype(np.uint8)
    image, file = Image.fromarray((values[..., ::-1] if is_bgr else values).squeeze()), io.BytesIO()
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
