"""Models with state, against loops that are written out here."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest
import soundfile

import zooquant
from support import make_normal, parse_onnx_model
from zooquant.backends.tflite.runtime import Interpreter, OpResolverType
from zooquant.commands.inspect import inspect_model
from zooquant.config.dataset import list_entries
from zooquant.config.source import ModelSource
from zooquant.data.loading import load_samples
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.metrics.drift import MAX_ENTRY_COUNT, StepErrors
from zooquant.metrics.tensors import Difference
from zooquant.quantization.sequences import iter_selected_steps

STATE = {"hidden": "next_hidden", "buffer": "next_buffer"}
CELL = """(float[1,8] x, float[1,16] hidden, float[1,16] buffer) => (y, next_hidden, next_buffer) {
    window = Concat<axis=1>(buffer, x)
    next_buffer = Slice(window, start, end, axis)
    joined = Concat<axis=1>(window, hidden)
    product = MatMul(joined, w)
    next_hidden = Tanh(product)
    y = MatMul(next_hidden, v)
}"""


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "cell.onnx"
    weights = {"w": make_normal(40, 16) / 6, "v": make_normal(16, 4)}
    onnx.save(parse_onnx_model(CELL, start=[8], end=[24], axis=[1], **weights), path)
    return path


@pytest.fixture(scope="module")
def model(model_path):
    return zooquant.load_model(model_path, state=STATE)


def run_onnx_loop(path, sequence):
    session, outputs = open_session(str(path)), []
    state = dict.fromkeys(STATE, np.zeros((1, 16), np.float32))
    for x in sequence:
        y, *values = session.run(["y", *STATE.values()], {"x": x.reshape(1, 8), **state})
        state = dict(zip(STATE, values, strict=True))
        outputs.append(y)
    return np.stack(outputs)


def test_each_sequence_starts_from_zeros_and_feeds_its_outputs_back(model, model_path):
    sequences = make_normal(3, 5, 8)
    expected = np.stack([run_onnx_loop(model_path, sequence) for sequence in sequences])
    np.testing.assert_allclose(zooquant.run_model(model, {"x": sequences})["y"], expected, atol=1e-5)
    np.testing.assert_allclose(zooquant.run_model(model, {"x": sequences[1]})["y"], expected[1], atol=1e-5)


def test_selected_steps_have_the_state_of_the_closed_loop(model, tmp_path):
    samples = load_samples([{"x": make_normal(count, 8)} for count in (4, 1, 6)], model.signature, None, tmp_path)
    run = FloatRunner(model.graph)
    expected, rows = [run(batch.feeds)["y"] for batch in samples.iter_batches()], [2, 3, 4, 9, 1, 7, 7, 5]
    for row, batch in zip(rows, iter_selected_steps(samples, rows, FloatRunner(model.graph)), strict=True):
        np.testing.assert_array_equal(FloatRunner(model.graph)(batch.feeds)["y"], expected[row])


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_the_reported_sqnr_is_that_of_a_loop_around_the_exported_file(model, model_path, tmp_path, target):
    sequences = [make_normal(count, 8) for count in (30, 7, 19)]
    quantized = zooquant.quantize_model(model, {"x": make_normal(4, 20, 8)}, target)
    result = zooquant.compare_models(model, quantized, [{"x": sequence} for sequence in sequences])
    files = zooquant.export_model(quantized, tmp_path, [{"x": sequences[0]}]).files
    assert all(quantized.scales[key] == quantized.scales[output] for key, output in STATE.items())

    def run_litert_loop(sequence):
        interpreter = Interpreter(str(files["model.tflite"]), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        run, scales, outputs = interpreter.get_signature_runner(), quantized.scales, []
        state = {key: np.full((1, 16), scales[key].zero_point, np.int8) for key in STATE}
        for x in np.clip(np.rint(sequence / scales["x"].scale) + scales["x"].zero_point, -128, 127).astype(np.int8):
            results = run(x=x[None], **state)
            state = {key: results[output] for key, output in STATE.items()}
            outputs.append(scales["y"].dequantize(results["y"]))
        return np.stack(outputs)

    expected = [run_onnx_loop(model_path, sequence) for sequence in sequences]
    actual = [
        run_litert_loop(x) if target == "tflite" else run_onnx_loop(files["model.qdq.onnx"], x) for x in sequences
    ]
    assert (result.status, result.samples, len(result.step_sqnr_db)) == ("pass", 3, 30)
    tolerance = 0.01 if target == "tflite" else 1
    assert result.sqnr_db == pytest.approx(
        Difference.between(np.concatenate(expected), np.concatenate(actual)).sqnr_db, abs=tolerance
    )
    if target == "tflite":
        assert result.step_sqnr_db[25] == pytest.approx(
            Difference.between(expected[0][25], actual[0][25]).sqnr_db, 1e-3
        )
    with np.load(files["golden.npz"]) as golden:
        assert golden["x"].shape == (30, 1, 8)
        np.testing.assert_array_equal(golden["hidden"][1:], golden["next_hidden"][:-1])


def test_vendor_targets_share_scales_and_record_the_state(model, tmp_path):
    data = {"x": make_normal(2, 5, 8)}
    quantized = zooquant.quantize_model(model, data, "cv18xx", method="minmax")
    assert all(quantized.scales[key] == quantized.scales[output] for key, output in STATE.items())
    zooquant.export_model(zooquant.quantize_model(model, data, "dpico", method="minmax"), tmp_path)
    recorded = np.loadtxt(tmp_path / "calib_data/cell.ms.bin_2.nchw.txt").reshape(2, 5, 16)
    np.testing.assert_allclose(recorded[:, 1:], zooquant.run_model(model, data)["next_hidden"][:, :-1, 0], atol=1e-6)


def test_step_errors_are_pooled_beyond_the_entry_limit():
    errors = StepErrors(1)
    for step in range(3 * MAX_ENTRY_COUNT):
        errors.update(step, {"y": Difference(signal=100, noise=1 if step < MAX_ENTRY_COUNT else 10)})
    columns = errors.summarize()
    assert columns["step_stride"] == 4
    assert columns["step_sqnr_db"] == [20] * (MAX_ENTRY_COUNT // 4) + [10] * (MAX_ENTRY_COUNT // 2)


def test_memory_does_not_grow_with_the_length_of_a_sequence(model, tmp_path):
    peaks = []
    for count in (100, 100, 2000):
        np.save(tmp_path / f"{count}.npy", make_normal(count, 8))
        tracemalloc.start()
        run = FloatRunner(model.graph)
        for batch in load_samples(tmp_path / f"{count}.npy", model.signature, None, tmp_path / "x").iter_batches():
            run(batch.feeds)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hiden": "next_hidden"}, "no input 'hiden'.*'hidden'"),
        ({"hidden": "product"}, "no output 'product'"),
        ({"hidden": "y"}, r"output 'y' .*\[1,4\].* cannot feed 'hidden'"),
    ],
)
def test_invalid_pairs_are_refused(model_path, state, message):
    with pytest.raises(zooquant.ZooError, match=message):
        zooquant.load_model(model_path, state=state)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_audio_is_cut_into_frames(model_path, tmp_path, suffix):
    model = zooquant.load_model(model_path, state=STATE, preprocess={"sample_rate": 8000, "frame": 8, "hop": 3})
    pcm = np.random.default_rng(0).integers(-30000, 30000, 1000, np.int16)
    (clips := tmp_path / "clips").mkdir()
    for name, length in (("long", 1000), ("short", 5)):
        soundfile.write(clips / f"{name}.{suffix}", pcm[:length], 8000)
    samples = load_samples(clips, model.signature, model.config.preprocess, tmp_path / "samples")
    expected = [*(pcm[start : start + 8] for start in range(0, 993, 3)), np.pad(pcm[:5], (0, 3))]
    np.testing.assert_array_equal([batch.feeds["x"][0] * 32768 for batch in samples.iter_batches()], expected)
    soundfile.write(clips / f"wrong.{suffix}", pcm, 44100)
    with pytest.raises(zooquant.ZooError, match=f"wrong.{suffix}: its sample rate is 44100 Hz, but .* 8000 Hz"):
        zooquant.run_model(model, clips)
    (clips / f"wrong.{suffix}").write_text("text")
    with pytest.raises(zooquant.ZooError, match=f"wrong.{suffix}: invalid audio file"):
        zooquant.run_model(model, clips)


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[2,B,4] state, int64 sr", "y = Relu(x) stateN = Add(state, x)", "state: {state: stateN}"),
        ("float[1,4] h0, float[1,4] c0", "y = Relu(x) cn = Add(c0, x) hn = Add(h0, cn)", "state: {h0: hn, c0: cn}"),
        ("float[1,T] past", "y = Relu(x) present = Concat<axis=1>(past, x)", "'past' may be state, but no single"),
        ("float[1,4] memory", "y = Add(memory, x) z = Relu(x)", "'memory' may be state, but no single"),
    ],
)
def test_inspect_proposes_only_pairs_that_fit(tmp_path, inputs, body, expected):
    outputs = ", ".join(re.findall(r"(\w+) = ", body))
    onnx.save(parse_onnx_model(f"(float[1,4] x, {inputs}) => ({outputs}) {{ {body} }}"), tmp_path / "model.onnx")
    text = inspect_model(ModelSource(model=str(tmp_path / "model.onnx")))
    assert expected in text
    assert ("  state: {" in text) == expected.startswith("state")
    if "sr" in inputs:
        assert "shapes: {state: [2, 1, 4]}" in text
        assert "constants: {sr: 16000}" in text


def test_audio_beside_its_feature_arrays_is_ignored(tmp_path):
    for name in ("a.wav", "a.npy", "b.wav", "b.npy"):
        (tmp_path / name).touch()
    assert [entry.files[0].name for entry in list_entries(str(tmp_path))] == ["a.npy", "b.npy"]
