"""Reads array files and raw files, and checks them against the model's input."""

from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from zooquant import sizes
from zooquant.config.dataset import ARRAY_EXTENSIONS
from zooquant.config.specs import SPEC_SUFFIX as SPEC
from zooquant.data.signature import Array, Input
from zooquant.data.specs.language import load_example_inputs
from zooquant.errors import ZooError, wrap_parse_errors

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
NUMPY_ERRORS = (ValueError, OverflowError, SyntaxError, TypeError, RuntimeError)  # the last: unsupported zip features


def open_arrays(path: Path) -> Array | NpzFile:
    """Pickled objects are refused, since loading them could execute code."""
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ZooError("is not a NumPy file" if file.tell() else "the file is empty")
    with wrap_parse_errors("invalid NumPy file", *NUMPY_ERRORS):
        content: Array | NpzFile = np.load(path, mmap_mode="r", allow_pickle=False)
    members = content.zip.infolist() if isinstance(content, NpzFile) and content.zip else []
    if sum(part.file_size for part in members) > sizes.MAX_NPZ_BYTES:
        raise ZooError(f"unpacks to over the limit of {sizes.MAX_NPZ_BYTES:,} bytes; .npy files have no limit")
    return content


def is_array_file(path: Path) -> bool:
    """Includes NNAPI specs, which reach this function only when `data` names one directly."""
    return path.name.lower().endswith((*ARRAY_EXTENSIONS, SPEC))


def load_array(path: Path, input_spec: Input, is_only_input: bool) -> Array:
    """The array of an .npy file, or the array for `input_spec` in an .npz file or in a spec's examples."""
    if path.name.lower().endswith(SPEC):
        return load_example_inputs(path, input_spec.name)
    content = open_arrays(path)
    if isinstance(content, np.ndarray):
        if not is_only_input:
            raise ZooError("holds one array, but the model has several inputs; use an .npz with one array per input")
        return content
    with content:
        names = [name for name in content.files if name != "labels"]
        if input_spec.name not in content.files and not (is_only_input and len(names) == 1):
            raise ZooError(f"has no array for {input_spec}, only {', '.join(content.files) or 'none'}")
        return read_member(content, input_spec.name if input_spec.name in content.files else names[0])


def read_member(archive: NpzFile, name: str) -> Array:
    with wrap_parse_errors(f"array '{name}'", *NUMPY_ERRORS):
        return np.asarray(archive[name])


def get_file_shape(input_spec: Input, layout: str | None) -> tuple[int, ...]:
    """The input's shape in a file with `layout`."""
    order = _get_permutation(input_spec, layout)
    return tuple(input_spec.shape[axis] for axis in np.argsort(order)) if order else input_spec.shape


def to_input_tensor(sample: Array, input_spec: Input, layout: str | None) -> Array:
    """Converts a whole input, or one item of its batch, to the model's layout and dtype."""
    shape = get_file_shape(input_spec, layout)
    if sample.shape != shape:
        sample = sample[None]
    if sample.shape not in (shape, (1, *shape[1:])):
        raise ZooError(
            f"a sample has shape {list(sample.shape[1:])}, but the model has {input_spec}"
            f"{_format_shape_hint(sample, input_spec)}"
        )
    order = _get_permutation(input_spec, layout)
    sample = sample.transpose(order) if order else sample
    if sample.dtype.kind not in "biuf":
        raise ZooError(f"holds {sample.dtype} values, but the model has {input_spec}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = sample.astype(input_spec.dtype, copy=False)
    if converted.dtype.kind != "f" and not np.array_equal(converted, sample):
        raise ZooError(f"holds {sample.dtype} values that do not fit {input_spec}")
    return converted


def load_raw(path: Path, input_spec: Input, layout: str | None) -> Array:
    size, dtype = path.stat().st_size, np.dtype(input_spec.dtype)
    if dtype == np.int64 and size == 4 * input_spec.size:  # MindSpore stores int64 inputs as int32
        dtype = np.dtype(np.int32)
    if size != input_spec.size * dtype.itemsize:
        raise ZooError(f"has {size} bytes, but {input_spec} needs {input_spec.size * dtype.itemsize}")
    layout = layout or "nhwc"
    return to_input_tensor(np.fromfile(path, dtype).reshape(get_file_shape(input_spec, layout)), input_spec, layout)


def _get_permutation(input_spec: Input, layout: str | None) -> tuple[int, ...] | None:
    """The axis permutation from the file's layout to the model's; None if they are equal."""
    if len(input_spec.shape) != 4 or layout is None or (layout == "nhwc") == input_spec.channels_last:
        return None
    return TO_NHWC if input_spec.channels_last else TO_NCHW


def _format_shape_hint(sample: Array, input_spec: Input) -> str:
    if len(input_spec.shape) == 4 and sorted(sample.shape[-3:]) == sorted(input_spec.shape[1:]):
        return "; set 'layout' to say how the data is ordered"
    return "; images need 'preprocess'" if sample.dtype == np.uint8 and len(input_spec.shape) == 4 else ""
