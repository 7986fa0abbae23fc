import numpy as np
import pytest

from support import make_normal, write_samples
from zooquant.backends.dpico import DpicoOptions
from zooquant.backends.dpico.export import format_values, write_dpico
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError

SHARED = "[batch_num] 1\n[net_type] 0\n[sparse_rate] 0\n[compile_mode] 1\n[save_original_model] true\n"


def export_files(directory, feeds, prefix="/far", **source):
    write_dpico(
        directory / "out",
        "m.onnx",
        ModelSource(model="models/m.onnx", **source),
        write_samples(feeds, directory),
        DpicoOptions(path_prefix=prefix),
    )
    return {str(path.relative_to(directory / "out")): path.read_bytes() for path in (directory / "out").glob("*/*")}


def test_one_input(tmp_path):
    x = np.float32([0, 3, 1, 4, 2, 5]).reshape(1, 3, 1, 2)
    listed = "[image_list] /far/calib_data/m.onnx.ms.bin.nchw.txt\n"
    assert export_files(tmp_path, [{"x": x}, {"x": x + 0.5}]) == {
        "cfg/m.onnx.cfg": f"[framework] 6\n{SHARED}{listed}".encode(),
        "cfg_atc/m.onnx_atc.cfg": f"[model] /far/models/m.onnx\n[framework] 5\n{SHARED}{listed}".encode(),
        "calib_data/m.onnx.ms.bin.nchw.txt": b"0.0 3.0 1.0 4.0 2.0 5.0 \n0.5 3.5 1.5 4.5 2.5 5.5 ",
        "input_nchw/m.onnx.ms.bin.nchw": x.tobytes(),
    }


def test_several_inputs_keep_their_own_files_types_and_shapes(tmp_path):
    files = export_files(tmp_path, [{"a:0": make_normal(1, 2), "b": np.uint8([7, 200])}], listed_shapes=[(1, 2), (2,)])
    assert files["cfg_atc/m.onnx_atc.cfg"].decode().splitlines()[-3:] == [
        "[image_list] a:0:/far/calib_data/m.onnx.ms.bin_1.nchw.txt;b:/far/calib_data/m.onnx.ms.bin_2.nchw.txt",
        "[input_type] b:UINT8",
        "[input_shape] a:0:1,2;b:2",
    ]
    assert (files["calib_data/m.onnx.ms.bin_2.nchw.txt"], files["input_nchw/m.onnx.ms.bin_2.nchw"]) == (
        b"7 200 ",
        b"\x07\xc8",
    )


@pytest.mark.parametrize(("name", "prefix"), [("a\n[b]", "/far"), ("a", "/my files")])
def test_text_that_the_parser_would_misread_is_refused_before_writing(tmp_path, name, prefix):
    with pytest.raises(ZooError, match="cannot hold"):
        export_files(tmp_path, [{name: make_normal(1, 2), "c": make_normal(1, 2)}], prefix)
    assert not (tmp_path / "out").exists()


def test_values_are_written_as_numpy_prints_them():
    values = np.concatenate(
        [
            make_normal(500) * 10 ** make_normal(500, seed=1).clip(-3, 3) ** 3,
            np.float32([0, -0.0, 1e-4, 1e16, 1e-45, 255]),
        ]
    )
    patterns = np.random.default_rng(0).integers(0x38000000, 0x4B000000, 100_000, np.uint32).view(np.float32)
    values = np.concatenate([values, patterns, np.arange(4096, dtype=np.float32) / 64 + 65536])
    assert format_values(values).decode() == "".join(f"{value!s} " for value in values)
