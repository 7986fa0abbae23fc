"""Decodes, resizes and crops images to the network's input size. Pixels stay uint8 until normalization."""

from pathlib import Path

import cv2
import numpy as np

from zooquant.config.preprocess import CHANNEL_ORDERS, Preprocess
from zooquant.data import frames
from zooquant.data.samples import Normalization, Placement
from zooquant.data.signature import Array, Input
from zooquant.errors import ZooError, wrap_parse_errors

cv2.setNumThreads(0)  # Snakemake allocates the cores

INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}
CHANNEL_COUNTS = (1, 3, 4)


def decode_image(path: Path, flags: int) -> Array:
    content = np.fromfile(path, np.uint8)
    try:
        image = cv2.imdecode(content, flags) if content.size else None
    except cv2.error as error:  # from its header, before any pixel is decoded
        too_large = "CV_IO_MAX_IMAGE" in str(error)
        raise ZooError("is over the limit of 2^30 pixels, or of 2^20 a side" if too_large else error.err) from None
    if image is None:
        raise ZooError("not an image that can be decoded" if content.size else "the file is empty")
    return image


def _read_alpha(path: Path) -> Array:
    """Uses Pillow, because OpenCV ignores the EXIF orientation when it keeps the alpha channel."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]


class ImagePreprocessor:
    """Preprocesses images for one model input."""

    def __init__(self, input_spec: Input, settings: Preprocess) -> None:
        if len(input_spec.shape) != 4:
            raise ZooError(f"{input_spec} cannot take images, which need rank 4")
        self.settings = settings
        self.channels_last = _is_channels_last(input_spec, settings)
        height, width, self.channels = (
            input_spec.shape[1:] if self.channels_last else (*input_spec.shape[2:], input_spec.shape[1])
        )
        self.size = (width, height) if settings.swap_height_width else (height, width)
        """Height and width of the cropped image."""
        self.gray = settings.is_gray or self.channels == 1
        if not self.gray and settings.order is None:
            raise ZooError(f"{input_spec} takes color images: set preprocess.channel_order to rgb or bgr")
        if self.channels not in ((1, 3) if self.gray else (len(settings.order or ""),)):
            raise ZooError(f"{input_spec} has {self.channels} channels, which does not fit its preprocess settings")
        if settings.net_input_dims not in (None, (height, width)):
            raise ZooError(f"preprocess.net_input_dims is {settings.net_input_dims}, but the model has {input_spec}")
        self.frame_format = self._select_frame_format()
        self._mean = self._load_mean_image(settings.mean_file) if settings.mean_file else None

    def get_normalization(self) -> Normalization:
        """The formula of either CVITEK toolchain, with its factors computed in float32."""
        settings, mean = self.settings, self._get_channel_values("mean")
        if settings.scale:
            scale = self._get_channel_values("scale")
            offset = mean.astype(np.float64) * scale
        else:
            factor = np.float32(settings.input_scale) / self._get_channel_values("std")
            scale, offset = np.float32(settings.raw_scale / 255) * factor, mean * factor
        return Normalization(
            scale=scale.tolist(),
            offset=offset.tolist(),
            channels_last=self.channels_last,
            subtracts_first=bool(settings.scale),
            follows_mean_image=self._mean is not None,
        )

    def from_file(self, path: Path) -> tuple[Array, Placement]:
        return self._preprocess_image(self._decode_file(path))

    def from_array(self, image: Array, layout: str | None) -> tuple[Array, Placement]:
        """`image` contains grayscale, RGB or RGBA values from 0 to 255."""
        image = _to_channels_last(image, layout)
        image = np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
        if image.shape[2] > 1 and self.gray:
            return self._preprocess_image(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
        if image.shape[2] == 3 and self.channels == 4:
            return self._preprocess_image(np.pad(image, ((0, 0), (0, 0), (0, 1)), constant_values=255))
        return self._preprocess_image(image[..., : self.channels])

    def encode_frame(self, path: Path) -> Array:
        """Encodes an image file as a camera frame: resized, but not cropped."""
        canvas, _ = self._resize_image(self._decode_file(path))
        return frames.encode_frame(canvas, self.frame_format, self.settings.aligned, self.settings.chip)

    def _decode_file(self, path: Path) -> Array:
        image = decode_image(path, cv2.IMREAD_GRAYSCALE if self.gray else cv2.IMREAD_COLOR_RGB)
        return np.dstack([image, _read_alpha(path)]) if self.channels == 4 else image

    def _select_frame_format(self) -> str:
        configured = self.settings.customization_format or self.settings.pixel_format
        if self.gray:
            return "grayscale"
        if configured is None or configured in CHANNEL_ORDERS:
            return f"{self.settings.order}_{'packed' if self.channels_last and self.channels == 3 else 'planar'}"
        if configured.startswith("rgba") != (self.channels == 4):
            raise ZooError(f"a frame in {configured} does not fit a model with {self.channels} channels")
        return configured

    def _get_channel_values(self, name: str) -> Array:
        values = np.array(getattr(self.settings, name), np.float32)
        if 1 < len(values) < self.channels:
            raise ZooError(f"preprocess.{name} has {len(values)} values for {self.channels} channels")
        return np.broadcast_to(values[: self.channels], self.channels)

    def _load_mean_image(self, path: str) -> Array:
        """The mean is cropped like the images, since Caffe's mean files have the size before cropping."""
        with wrap_parse_errors(path, ValueError), open(path, "rb") as file:
            mean = _to_channels_last(np.lib.format.read_array(file), None).astype(np.float32)
            if np.less(mean.shape[:2], self.size).any() or mean.shape[2] not in (1, self.channels):
                raise ZooError(f"its shape {list(mean.shape)} does not cover {[*self.size, self.channels]}")
            if not np.isfinite(mean).all():
                raise ZooError("holds NaN or infinity")
        return self._crop_image(mean)[0]

    def _preprocess_image(self, image: Array) -> tuple[Array, Placement]:
        canvas, (top, left, height, width) = self._resize_image(image)
        if self.frame_format.startswith("yuv"):
            canvas = frames.simulate_yuv_round_trip(canvas)
        pixels, y, x = self._crop_image(canvas[..., ::-1] if self.settings.order == "bgr" else canvas)
        pixels = pixels if self._mean is None else pixels - self._mean
        pixels = pixels.swapaxes(0, 1) if self.settings.swap_height_width else pixels
        rows, columns = self.size
        placement = Placement((left - x) / columns, (top - y) / rows, width / columns, height / rows)
        return (pixels if self.channels_last else pixels.transpose(2, 0, 1)), placement

    def _resize_image(self, image: Array) -> tuple[Array, tuple[int, int, int, int]]:
        """Returns the canvas to crop from, and the resized image's top, left, height and width on it."""
        settings, (height, width) = self.settings, image.shape[:2]
        canvas_size = settings.resize_dims or self.size
        if side := settings.short_side:
            canvas_size = (height * side // min(height, width), width * side // min(height, width))
        canvas_size = size = (max(canvas_size[0], self.size[0]), max(canvas_size[1], self.size[1]))
        ratios = canvas_size[0] / height, canvas_size[1] / width
        is_letterbox = settings.keep_aspect_ratio and settings.keep_ratio_mode == "letterbox"
        if is_letterbox:
            size = (max(int(height * min(ratios)), 1), max(int(width * min(ratios)), 1))
        elif settings.keep_aspect_ratio:
            size = (max(int(height * max(ratios)), canvas_size[0]), max(int(width * max(ratios)), canvas_size[1]))
        image = cv2.resize(image, size[::-1], interpolation=INTERPOLATIONS[settings.interpolation])
        top, left = (int((available - length) / 2) for available, length in zip(canvas_size, size, strict=True))
        top, left = (0, 0) if is_letterbox and settings.pad_type == "normal" else (top, left)
        visible = image.reshape(*size, -1)[max(-top, 0) :, max(-left, 0) :][: canvas_size[0], : canvas_size[1]]
        canvas = np.full((*canvas_size, self.channels), settings.pad_value, image.dtype)
        canvas[max(top, 0) :, max(left, 0) :][: size[0], : size[1]] = visible
        return canvas, (top, left, *size)

    def _crop_image(self, canvas: Array) -> tuple[Array, int, int]:
        is_centered, sides = self.settings.crop_method == "center", zip(canvas.shape, self.size, strict=False)
        y, x = (available // 2 - length // 2 if is_centered else available - length for available, length in sides)
        return canvas[y : y + self.size[0], x : x + self.size[1]], y, x


def _to_channels_last(image: Array, layout: str | None) -> Array:
    image = image[0] if image.ndim == 4 and len(image) == 1 else image
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim == 3 and (layout == "nchw" or image.shape[2] not in CHANNEL_COUNTS):
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in CHANNEL_COUNTS:
        raise ZooError(f"preprocess needs images, but this has shape {list(image.shape)}")
    return image


def _is_channels_last(input_spec: Input, settings: Preprocess) -> bool:
    first, last = input_spec.shape[1] in CHANNEL_COUNTS, input_spec.shape[3] in CHANNEL_COUNTS
    if settings.layout:
        return settings.layout == "nhwc"
    return input_spec.channels_last if first == last else last
