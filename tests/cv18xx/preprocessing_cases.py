"""Preprocessing settings that both tpu-mlir and zooquant support. `conformance/` records the vendor's results."""

import cv2
import numpy as np

from zooquant.config.preprocess import Preprocess
from zooquant.data.images import ImagePreprocessor
from zooquant.data.signature import Input

NORMALIZED = {"mean": "123.675,116.28,103.53", "scale": "0.01712475,0.017507,0.01742919"}
KEEP_RATIO = {"keep_aspect_ratio": True}
TENSORS = [
    {"pixel_format": "rgb"},
    {"pixel_format": "bgr", "resize_dims": "15,17"},
    {"pixel_format": "bgr", "channel_format": "nhwc"},
    {"pixel_format": "gray", **KEEP_RATIO},
    {"pixel_format": "rgba", "mean": "1,2,3,4", "scale": "0.1,0.2,0.3,0.4"},
    {"pixel_format": "rgb", "pad_value": 114, **KEEP_RATIO},
    {"pixel_format": "rgb", "pad_type": "normal", "resize_dims": "14,13", **KEEP_RATIO},
    {"pixel_format": "bgr", "keep_ratio_mode": "short_side_scale", "resize_dims": "13,12", **KEEP_RATIO},
]
FORMATS = ["RGB_PLANAR", "RGB_PACKED", "BGR_PLANAR", "BGR_PACKED", "GRAYSCALE", "YUV420_PLANAR", "YUV_NV12", "YUV_NV21"]
FRAMES = [
    {
        "pixel_format": "gray" if frame_format == "GRAYSCALE" else "rgb",
        "customization_format": frame_format,
        "resize_dims": "14,36",
    }
    | {"aligned": aligned, "chip": chip}
    for frame_format in FORMATS
    for aligned, chip in ((False, "cv183x"), (True, "cv183x"), (True, "cv181x"))
]
CASES = [NORMALIZED | case for case in TENSORS + FRAMES]


def write_image(directory):
    cv2.imwrite(str(directory / "image.png"), np.random.default_rng(0).integers(0, 256, (23, 41, 4), np.uint8))
    return directory / "image.png"


def get_input_shape(case):
    channels = 1 if case["pixel_format"] == "gray" else len(case["pixel_format"])
    return [1, 10, 12, channels] if "channel_format" in case else [1, channels, 10, 12]


def to_vendor_settings(case):
    return case | {"input_shapes": [get_input_shape(case)], "fuse_pre": "customization_format" in case}


def preprocess_image(case, path):
    preprocessor = ImagePreprocessor(Input(name="x", dtype="float32", shape=get_input_shape(case)), Preprocess(**case))
    if "customization_format" in case:
        return preprocessor.encode_frame(path)
    return preprocessor.get_normalization().apply(preprocessor.from_file(path)[0]).ravel()
