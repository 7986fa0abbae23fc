"""Encodes images as the frames that the CV18xx video hardware passes to the NPU."""

import numpy as np

from zooquant.data.signature import Array
from zooquant.errors import ZooError

TO_YUV = ((0.2569, 0.5044, 0.0979, 16), (-0.1483, -0.2911, 0.4394, 128), (0.4394, -0.3679, -0.0715, 128))


def encode_frame(rgb: Array, pixel_format: str, aligned: bool, chip: str) -> Array:
    """Encodes a [height, width, channels] image. `aligned` pads rows and planes with zeros."""
    row_alignment, plane_alignment = (32, 4096) if chip == "cv183x" else (64, 64)
    if pixel_format.startswith("yuv"):  # always aligned
        y, u, v = _to_yuv(rgb)
        if pixel_format == "yuv420_planar":
            return np.concatenate(
                [
                    _pad_plane(y, 2 * row_alignment, plane_alignment),
                    _pad_plane(u, row_alignment, plane_alignment),
                    _pad_plane(v, row_alignment, plane_alignment),
                ]
            )
        pairs = np.dstack((u, v) if pixel_format == "yuv_nv12" else (v, u)).reshape(len(u), -1)
        return np.concatenate(
            [_pad_plane(y, row_alignment, plane_alignment), _pad_plane(pairs, row_alignment, plane_alignment)]
        )
    row_alignment, plane_alignment = (row_alignment, plane_alignment) if aligned else (1, 1)
    pixels = rgb[..., ::-1] if pixel_format.startswith("bgr") else rgb
    if pixel_format == "grayscale":
        return _pad_plane(pixels[..., 0], row_alignment, 1)
    if pixel_format.endswith("packed"):
        return _pad_plane(pixels.reshape(len(pixels), -1), row_alignment, 1)
    return np.concatenate(
        [_pad_plane(channel, row_alignment, plane_alignment) for channel in pixels.transpose(2, 0, 1)]
    )


def simulate_yuv_round_trip(rgb: Array) -> Array:
    """Converts RGB to YUV and back, in bfloat16 as the chip does."""
    from ml_dtypes import bfloat16

    def round_to_bfloat16(x: Array | float) -> Array:
        return np.asarray(x, np.float32).astype(bfloat16).astype(np.float32)

    luma, *chroma = (plane.astype(np.float32) for plane in _to_yuv(rgb))
    y, (u, v) = (
        round_to_bfloat16(round_to_bfloat16(1.164) * (luma - 16)),
        (plane.repeat(2, 0).repeat(2, 1) - 128 for plane in chroma),
    )
    channels = (
        y + round_to_bfloat16(1.596) * v,
        round_to_bfloat16(y + round_to_bfloat16(-0.813) * v) + round_to_bfloat16(-0.391) * u,
        y + round_to_bfloat16(2.018) * u,
    )
    return np.asarray(round_to_bfloat16(np.dstack(channels)).round().clip(0, 255), np.uint8)


def _to_yuv(rgb: Array) -> tuple[Array, Array, Array]:
    """Values are truncated. Chroma is taken from the first pixel of each 2x2 block."""
    if rgb.shape[0] % 2 or rgb.shape[1] % 2:
        raise ZooError(f"a YUV frame needs an even height and width, not {rgb.shape[0]}x{rgb.shape[1]}")
    red, green, blue = rgb.astype(np.float64).transpose(2, 0, 1)
    y, u, v = ((r * red + g * green + b * blue + offset).clip(0, 255).astype(np.uint8) for r, g, b, offset in TO_YUV)
    return y, u[::2, ::2], v[::2, ::2]


def _pad_plane(rows: Array, row_alignment: int, plane_alignment: int) -> Array:
    flat = np.pad(rows, ((0, 0), (0, -rows.shape[1] % row_alignment))).ravel()
    return np.pad(flat, (0, -len(flat) % plane_alignment))
