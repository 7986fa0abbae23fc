"""How an image or audio becomes an input tensor. The image keys are those of CVITEK's tools and of tpu-mlir."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from zooquant.config.fields import AnyCase, Numbers, Size, UserPath
from zooquant.settings import Settings

FrameFormat = Literal[
    "rgb_planar", "rgb_packed", "bgr_planar", "bgr_packed", "rgba_planar", "grayscale",
    "yuv420_planar", "yuv_nv12", "yuv_nv21",
]  # fmt: skip
Layout = Annotated[Literal["nchw", "nhwc"] | None, AnyCase]
CHANNEL_ORDERS = ("rgb", "bgr", "rgba")
AUDIO_KEYS = {"sample_rate", "frame", "hop"}
PythonNone = BeforeValidator(lambda value: None if value in ("none", "None", "") else value)


class Preprocess(Settings):
    net_input_dims: Size | None = None
    """The height and width of the model's input. It is only checked against the model."""
    resize_dims: Size | None = None
    """The height and width before cropping. By default, and at least, those of the model's input."""
    short_side: PositiveInt | None = None
    """Resizes so that the shorter side has this length, instead of to `resize_dims`."""
    keep_aspect_ratio: bool = False
    """Fits the image into `resize_dims` by `keep_ratio_mode` instead of stretching it."""
    keep_ratio_mode: Annotated[Literal["letterbox", "short_side_scale"], AnyCase] = "letterbox"
    """`letterbox` pads the image to `resize_dims`; `short_side_scale` covers `resize_dims` and crops the excess."""
    pad_value: int = Field(default=0, ge=0, le=255)
    """The pixel value of the letterbox padding."""
    pad_type: Annotated[Literal["center", "normal"], AnyCase] = "center"
    """The position of a letterboxed image: centred, or at the top left for `normal`."""
    interpolation: Annotated[Literal["nearest", "linear", "cubic", "area", "lanczos"], AnyCase] = "linear"
    """The OpenCV interpolation method for resizing."""
    crop_method: Annotated[Literal["center", "right"], AnyCase] = "center"
    """The region that cropping keeps: `center` starts at `H//2 - h//2`, and `right` is the bottom-right corner."""
    swap_height_width: bool = False
    """Transposes the cropped image, for models that were trained in MATLAB."""
    channel_order: Annotated[Literal["rgb", "bgr", "rgba"] | None, AnyCase] = None
    """The channel order of the model's input. Required for colour inputs, unless `pixel_format` implies it."""
    gray: bool = False
    """Decodes images as grayscale, repeated if the model takes three channels."""
    pixel_format: Annotated[FrameFormat | Literal["rgb", "bgr", "rgba", "gray"] | None, AnyCase, PythonNone] = None
    """The format of the camera's frames, or a channel order. It implies `channel_order` or `gray`."""
    customization_format: Annotated[FrameFormat | None, AnyCase, PythonNone] = None
    """The format of the camera's frames, independent of the model's channel order."""
    aligned: bool = False
    """Pads a frame's rows and planes as the video hardware of `chip` does."""
    chip: Annotated[Literal["cv180x", "cv181x", "cv182x", "cv183x"], AnyCase] = "cv183x"
    """The processor that determines the alignment of a frame's rows and planes."""
    data_format: Layout = None
    """The layout of the model's input. By default it is inferred from the shape."""
    channel_format: Layout = None
    """tpu-mlir's name for `data_format`."""
    raw_scale: PositiveFloat = 255
    """The value of a white pixel before `mean` is subtracted."""
    mean_file: UserPath | None = None
    """An `.npy` image in 0..255 and in the model's channel order, subtracted first. A larger one is cropped."""
    mean: Numbers = (0,)
    """Subtracted after scaling to `raw_scale`: one value, or one per channel in the model's order."""
    std: Numbers = (1,)
    """The divisor after `mean` is subtracted: one value, or one per channel in the model's order."""
    input_scale: float = 1
    """A factor that is applied after `mean` is subtracted."""
    scale: Numbers | None = None
    """The factor in tpu-mlir's `(pixel - mean) * scale`, instead of `raw_scale`, `std` and `input_scale`."""
    sample_rate: PositiveInt | None = None
    """Audio: the model's sample rate in Hz. Required; a file with another rate is an error."""
    frame: PositiveInt | None = None
    """Audio: the number of audio samples per step. It is only checked against the model's input."""
    hop: PositiveInt | None = None
    """Audio: the number of audio samples between the starts of two frames. By default `frame`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.frame or self.hop) and not self.sample_rate:
            raise ValueError("frame and hop need sample_rate")
        if self.short_side and (self.resize_dims or self.keep_aspect_ratio):
            raise ValueError("give either short_side, or resize_dims and keep_aspect_ratio")
        if 0 in self.std or 0 in (self.scale or ()):
            raise ValueError("std and scale cannot be 0")
        if self.scale and (self.raw_scale, set(self.std), self.input_scale) != (255, {1}, 1):
            raise ValueError("give either scale, or raw_scale, std and input_scale")
        if self.channel_order and self.order != self.channel_order:
            raise ValueError(
                f"pixel_format {self.pixel_format} contradicts channel_order {self.channel_order};"
                " a frame in another order than the model's is a customization_format"
            )
        if self.data_format and self.channel_format not in (None, self.data_format):
            raise ValueError("data_format contradicts channel_format")
        return self

    @property
    def order(self) -> str | None:
        prefix = (self.pixel_format or "").partition("_")[0]
        return prefix if prefix in CHANNEL_ORDERS else self.channel_order

    @property
    def is_gray(self) -> bool:
        return self.gray or (self.customization_format or self.pixel_format or "").startswith("gray")

    @property
    def layout(self) -> str | None:
        return self.data_format or self.channel_format

    def list_files(self) -> list[str]:
        return [self.mean_file] if self.mean_file else []
