"""A model's preprocessing, for the tpu-mlir tools that decode images."""

from pathlib import Path
from typing import Any

import numpy as np

from zooquant.config.dataset import IMAGE_EXTENSIONS
from zooquant.config.preprocess import Preprocess
from zooquant.data.images import ImagePreprocessor
from zooquant.data.samples import SampleIndex


def get_input_attributes(index: SampleIndex, settings: Preprocess) -> dict[str, dict[str, Any]]:
    """The attributes of `top.Input`, by input name. Empty if the vendor's tools would produce different pixels."""
    unsupported_settings = (settings.short_side, settings.mean_file, settings.swap_height_width)
    if any(unsupported_settings) or settings.interpolation != "linear" or settings.crop_method != "center":
        return {}
    attributes = {}
    for model_input in (model_input for model_input in index.inputs if model_input.name in index.normalizations):
        image_input, normalization = ImagePreprocessor(model_input, settings), index.normalizations[model_input.name]
        if not image_input.gray or image_input.channels == 1:
            attributes[model_input.name] = {
                "do_preprocess": True,
                "channel_format": "nhwc" if image_input.channels_last else "nchw",
                "pixel_format": "gray" if image_input.gray else settings.order,
                "resize_dims": np.maximum(settings.resize_dims or 0, image_input.size).tolist(),
                "mean": np.divide(normalization.offset, normalization.scale).tolist(),
                "scale": normalization.scale,
                "yuv_type": "",
            } | settings.model_dump(include={"keep_aspect_ratio", "keep_ratio_mode", "pad_type", "pad_value"})
    return attributes


def write_frame(index: SampleIndex, settings: Preprocess, path: Path) -> None:
    """Writes the first sample as a raw camera frame, if it is an image file."""
    file = Path(index.samples[0].file)
    if file.suffix.lower() in IMAGE_EXTENSIONS:
        ImagePreprocessor(index.inputs[0], settings).encode_frame(file).tofile(path)
