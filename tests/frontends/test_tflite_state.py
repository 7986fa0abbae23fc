"""Recurrent layers and variables equal LiteRT at every step of a sequence."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from tflite_micro import runtime

from litert import (
    RELU,
    TANH,
    Reference,
    Subgraph,
    Tensor,
    assert_bit_exact,
    build_model,
    build_simulator,
    convert_model,
    create_initial_state,
    make_constant,
    make_operator,
    make_variable,
)
from support import assert_matches, assert_replay_is_exact, make_normal
from zooquant.backends.tflite import TfliteOptions
from zooquant.backends.tflite.importing import retarget_model
from zooquant.backends.tflite.original import read_original
from zooquant.backends.tflite.verify import verify_file
from zooquant.backends.tflite.writer import write_model
from zooquant.backends.verification import select_feeds
from zooquant.config.source import ModelSource
from zooquant.data.loading import load_samples
from zooquant.evaluation.quantized_golden import write_quantized_golden
from zooquant.frontends import ImportedModel, get_signature
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import get_state_pairs
from zooquant.lowering.backend import load_backend

SEEDS = itertools.count()
UNITS, FEATURES, BATCH = 8, 5, 2


def make_weight(*shape, dtype=None, scale=None):
    """Values of about 0.4, in float or quantized with about `scale`."""
    values = 0.4 * make_normal(*shape, seed=(seed := next(SEEDS)))
    if not dtype:
        return make_constant(values)
    scale *= 1 + seed % 4 / 5
    return make_constant((values / scale).clip(-np.iinfo(dtype).max, np.iinfo(dtype).max), dtype, scale)


def make_lstm_weights(quantized=False, coupled=False, peepholes=False, projection=False, normalized=False):
    """Returns the operands before the states, the states, and the factors of layer normalization."""

    def make_tensor(*shape, dtype, scale):
        return make_weight(*shape, dtype=quantized and dtype, scale=scale)

    def make_gates(*shape, present=True, **quantization):
        return [make_tensor(*shape, **quantization) if present and (g or not coupled) else None for g in range(4)]

    size = 3 if projection else UNITS
    weights = [
        *make_gates(UNITS, FEATURES, dtype="int8", scale=0.008),
        *make_gates(UNITS, size, dtype="int8", scale=0.007),
        *make_gates(UNITS, present=peepholes, dtype="int16", scale=5e-5)[:3],
        *make_gates(UNITS, dtype="int32", scale=5e-8 if normalized else 4e-4),
        make_tensor(size, UNITS, dtype="int8", scale=0.009) if projection else None,
        make_tensor(size, dtype="int32", scale=1e-4) if projection else None,
    ]
    states = [make_variable(BATCH, size), make_variable(BATCH, UNITS)]
    if quantized:
        states = [
            make_variable(BATCH, size, dtype="int8", scale=0.0071, zero_point=5),
            make_variable(BATCH, UNITS, dtype="int16", scale=2.0**-11),
        ]
    return weights, states, make_gates(UNITS, present=normalized, dtype="int16", scale=5e-5)


def make_lstm(shape=(BATCH, 4, FEATURES), options=(), **features):
    name = "LSTM" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    kind = "LSTM" if len(shape) == 2 else "UnidirectionalSequenceLSTM"
    x, y, options = Tensor(shape=shape), Tensor(), dict(options, fusedActivationFunction=TANH)
    if features.get("quantized"):
        x, y = Tensor("int8", shape, 0.05, -9), Tensor("int8", (), 0.0071, 5)
        hidden = Tensor("int8", (0,), *((0.006, -3) if features.get("projection") else (0.0071, 5)))
        options["inner"] = [*(Tensor("int16", (0,), 3e-4 + gate * 1e-4) for gate in range(4)), hidden]
    return make_operator(name, [x, *itertools.chain(*make_lstm_weights(**features))], y, kind, **options)


def make_bidirectional_lstm(has_auxiliary_weights, **options):
    (forward, forward_states, _), (backward, backward_states, _) = make_lstm_weights(), make_lstm_weights()
    auxiliary = [make_weight(UNITS, FEATURES) if has_auxiliary_weights else None for _ in range(8)]
    x, second = (Tensor(shape=(BATCH, BATCH, FEATURES)) for _ in range(2))
    inputs = [x, *forward, *backward, *forward_states, *backward_states, second, *auxiliary]
    outputs = [Tensor()] if options.get("mergeOutputs") else [Tensor(), Tensor()]
    kind = "BidirectionalSequenceLSTM"
    return make_operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, kind, fusedActivationFunction=TANH, **options)


def make_rnn(name, kind, shape, directions=1):
    inputs = [Tensor(shape=shape)]
    for _ in range(directions):
        inputs += [make_weight(3, FEATURES), make_weight(3, 3), make_weight(3), make_variable(BATCH, 3)]
    inputs += [None] * 3 * (directions - 1)
    return make_operator(name, inputs, [Tensor() for _ in range(directions)], kind, fusedActivationFunction=TANH)


def make_svdf(memory_type=None, zero_point=0):
    x, y, memory = Tensor(shape=(BATCH, FEATURES)), Tensor(), make_variable(BATCH, 24)
    weights = [make_weight(6, FEATURES), make_weight(6, 4), make_weight(3)]
    if memory_type:
        scale = 0.008 if memory_type == "int8" else 1e-3
        x, y = Tensor("int8", x.shape, 0.05, -9), Tensor("int8", (BATCH, 3), 0.03, -128)
        memory = make_variable(BATCH, 24, dtype=memory_type, scale=8 * scale, zero_point=zero_point)
        weights = [
            make_weight(6, FEATURES, dtype="int8", scale=0.008),
            make_weight(6, 4, dtype=memory_type, scale=scale),
        ]
        weights.append(make_constant([900, -700, 30], scale=memory.scale * weights[1].scale))
    return make_operator("SVDF", [x, *weights, memory], y, "SVDF", rank=2, fusedActivationFunction=RELU)


def make_handle(name=b"history"):
    handle = Tensor("resource")
    return handle, make_operator("VAR_HANDLE", [], handle, "VarHandle", container=b"", sharedName=name)


def make_streaming_layer(quantized=False, read_scale=0.05):
    """A fully connected layer over the last three inputs, whose history starts from stored values."""

    def make_tensor(*shape, scale=0.05):
        return Tensor("int8", shape, scale, -9) if quantized else Tensor(shape=shape)

    initial = make_constant([range(-20, 20, 5)], *(("int8", 0.05, -9) if quantized else ("float32",)))
    (first_handle, create_first), (handle, create) = make_handle(), make_handle()
    initialization = Subgraph([], [], [create_first, make_operator("ASSIGN_VARIABLE", [first_handle, initial], [])])
    history, window, rest = make_tensor(1, 8, scale=read_scale), make_tensor(1, 12), make_tensor(1, 8)
    scaled, weight = make_tensor(1, 8), make_weight(3, 12, dtype=quantized and "int8", scale=0.008)
    return [
        make_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=initialization),
        create,
        make_operator("READ_VARIABLE", [handle], history),
        make_operator("QUANTIZE" if quantized else "NEG", [history], scaled),
        make_operator("CONCATENATION", [scaled, make_tensor(1, 4)], window, "Concatenation", axis=1),
        make_operator("SLICE", [window, [0, 4], [1, 8]], rest),
        make_operator("ASSIGN_VARIABLE", [handle, rest], []),
        make_operator("FULLY_CONNECTED", [window, weight, None], make_tensor(1, 3), "FullyConnected"),
    ]


FLOAT_CASES = {
    "LSTM": [make_lstm(options={"cellClip": 0.8})],
    "LSTM step": [make_lstm((BATCH, FEATURES), normalized=True)],
    "LSTM coupled": [make_lstm((4, BATCH, FEATURES), {"timeMajor": True}, coupled=True)],
    "LSTM projected": [make_lstm(options={"projClip": 0.3}, peepholes=True, projection=True)],
    "LSTM cross-linked": [make_bidirectional_lstm(True, timeMajor=True, mergeOutputs=True)],
    "LSTM parallel": [make_bidirectional_lstm(False, timeMajor=True)],
    "RNN step": [make_rnn("RNN", "RNN", (BATCH, FEATURES))],
    "RNN": [make_rnn("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (BATCH, 4, FEATURES))],
    "RNN bidirectional": [make_rnn("BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNN", (BATCH, 4, FEATURES), 2)],
    "SVDF": [make_svdf()],
    "resource variable": make_streaming_layer(),
}
INTEGER_CASES = {
    "LSTM": [make_lstm(options={"cellClip": 0.7}, quantized=True)],
    "LSTM step": [make_lstm((BATCH, FEATURES), quantized=True)],
    "LSTM coupled": [make_lstm((4, BATCH, FEATURES), {"timeMajor": True}, quantized=True, coupled=True)],
    "LSTM projected": [make_lstm(options={"projClip": 0.6}, quantized=True, peepholes=True, projection=True)],
    "LSTM projected step": [make_lstm((BATCH, FEATURES), quantized=True, peepholes=True, projection=True)],
    "LSTM with a projection alone": [make_lstm(quantized=True, projection=True)],
    "LSTM normalized": [make_lstm((BATCH, FEATURES), quantized=True, peepholes=True, normalized=True)],
    "SVDF": [make_svdf("int16")],
    "resource variable": make_streaming_layer(True),
    "resource variable read with another scale": make_streaming_layer(True, read_scale=0.04),
}


def iter_steps(reference, count):
    generator = np.random.default_rng(0)
    for _ in range(count):
        yield {
            key: (generator.normal(size=x["shape"]) * (30 if x["dtype"] == np.int8 else 1))
            .clip(-128, 127)
            .astype(x["dtype"])
            for key, x in reference.inputs.items()
        }


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_float_sequence_equals_litert(name):
    content = build_model(*FLOAT_CASES[name])
    reference, graph = Reference(content, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES), convert_model(content)
    run, state = FloatRunner(graph), create_initial_state(graph)
    for feeds in iter_steps(reference, 6):
        expected, actual, state = reference(feeds), run(state | feeds), {}
        assert_matches(*({key: tensors[key] for key in reference.outputs} for tensors in (actual, expected)), 1e-5)


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integer_sequence_is_bit_exact(name):
    content = build_model(*INTEGER_CASES[name])
    simulator, reference = build_simulator(convert_model(content)), Reference(content)
    for feeds in iter_steps(reference, 200):
        assert_bit_exact(simulator, reference, feeds)
    real_steps = [{key: simulator.dequantize(key, x) for key, x in feeds.items()} for feeds in iter_steps(reference, 9)]
    assert_replay_is_exact(simulator, [create_initial_state(simulator.graph) | real_steps[0], *real_steps])
    assert "another scale" in name or all(step.bits for step in simulator.steps)


@pytest.mark.parametrize("name", [name for name in INTEGER_CASES if "projected" not in name])
def test_float_run_of_an_integer_model_is_close(name):
    """With a projection, LiteRT's integer kernel misplaces the peepholes."""
    content = build_model(*INTEGER_CASES[name])
    graph, reference = convert_model(content), Reference(content)
    simulator, run, state, (output,) = (
        build_simulator(graph),
        FloatRunner(graph),
        create_initial_state(graph),
        reference.outputs,
    )
    parameters, errors = simulator.table.activations[output], []
    for stored in iter_steps(reference, 20):
        feeds, state = state | {key: simulator.dequantize(key, x) for key, x in stored.items()}, {}
        expected = (run(feeds)[output] / parameters.scale + parameters.zero_point).clip(-128, 127)
        errors.append(np.abs(simulator(feeds)[output] - expected))
    assert np.mean(errors) < 1


def make_saturating_lstm(cell_scale):
    """The recurrent products exceed 16 bits."""
    operator = make_lstm(quantized=True)
    for weight in operator[1][1:9]:
        weight.scale *= 12
    operator[1][19].scale = cell_scale
    return operator


MICRO_CASES = {
    "SVDF with an 8-bit memory": make_svdf("int8", zero_point=-7),
    "SVDF": make_svdf("int16"),
    "LSTM": make_lstm(options={"cellClip": 0.7}, quantized=True),
    "LSTM time-major": make_lstm((4, BATCH, FEATURES), {"timeMajor": True}, quantized=True),
    **{f"LSTM with cell scale 2^{power}": make_saturating_lstm(2.0**power) for power in (-15, -12, -9)},
}


@pytest.mark.parametrize("name", MICRO_CASES)
def test_integer_sequence_equals_tflite_micro(name):
    _, (x, *_), (y,), *_ = MICRO_CASES[name]
    y.shape = y.shape or (*x.shape[:2], UNITS)  # TFLite Micro infers no shapes
    interpreter = runtime.Interpreter.from_bytes(content := build_model(MICRO_CASES[name]), arena_size=2**16)
    simulator = build_simulator(graph := convert_model(content), "tflite-micro")
    state = create_initial_state(graph)
    for values in np.random.default_rng(0).integers(-60, 60, (300, *x.shape), np.int8):
        interpreter.set_input(values, 0)
        interpreter.invoke()
        outputs, state = simulator(state | {"t0": simulator.dequantize("t0", values)}), {}
        np.testing.assert_array_equal(outputs[simulator.outputs[0]], interpreter.get_output(0))


def test_variable_that_only_the_initialization_assigns_is_a_constant():
    operators = make_streaming_layer()
    content = build_model(*operators[:5], operators[-1])
    graph, reference = convert_model(content), Reference(content)
    assert not get_state_pairs(graph)
    (feeds,), (output,) = iter_steps(reference, 1), reference.outputs
    assert_matches(FloatRunner(graph)(feeds), {output: reference(feeds)[output]})


def test_outputs_option_keeps_the_assignments_that_it_depends_on():
    content = build_model(*make_streaming_layer())
    (pair,) = get_state_pairs(convert_model(content, outputs=["t2"]))
    assert (pair.input, pair.initial_values) == ("t1", list(range(-20, 20, 5)))


@pytest.mark.parametrize("name", ["LSTM", "SVDF", "resource variable"])
def test_original_file_is_verified_over_several_sequences(tmp_path, name):
    (path := tmp_path / "m.tflite").write_bytes(content := build_model(*INTEGER_CASES[name]))
    model, ((key, details),) = build_simulator(convert_model(content)).model, Reference(content).inputs.items()
    sequences = np.random.default_rng(0).integers(-60, 60, (3, 5, *details["shape"]), np.int8)
    feeds = select_feeds(model, load_data(model.graph, {key: sequences}, tmp_path))
    assert list(verify_file(*read_original(path, model.graph), model, feeds)) == ["verified"]
    assert "verification_error" in verify_file(*read_original(path, model.graph), model, feeds[::2])


@pytest.mark.parametrize("name", ["LSTM", "LSTM coupled", "LSTM projected", "LSTM normalized", "SVDF"])
def test_rewritten_file_has_builtin_operators_with_variables(tmp_path, name):
    (path := tmp_path / "m.tflite").write_bytes(content := build_model(*INTEGER_CASES[name]))
    model, ((key, details),) = build_simulator(convert_model(content)).model, Reference(content).inputs.items()
    interface = TfliteOptions(input_type="float32", output_type="float32")
    model = replace(model, target=model.target.model_copy(update={"interface": interface}))
    model = retarget_model(model, load_backend(model.target), ModelSource(model=str(path)), None)
    file = write_model(model)
    rewritten, original = Reference(file.content, keep_all=False), Reference(content, keep_all=False)
    assert not file.custom_nodes and (list(rewritten.inputs), rewritten.outputs) == ([key], original.outputs)
    (scale, zero_point), (output,) = details["quantization"], original.interpreter.get_output_details()
    for feeds in iter_steps(original, 20):
        actual = rewritten({key: np.float32(scale) * (feeds[key] - np.float32(zero_point))})[output["name"]]
        stored = (actual / output["quantization"][0]).round() + output["quantization"][1]
        np.testing.assert_array_equal(stored, original(feeds)[output["name"]])


def load_data(graph, data, directory):
    return load_samples(data, get_signature(ImportedModel(graph), ModelSource(model="m.tflite")), None, directory)


def test_golden_file_has_only_the_inputs_and_outputs_of_the_source(tmp_path):
    content = build_model(*make_streaming_layer(True))
    simulator, reference = build_simulator(convert_model(content)), Reference(content)
    (key,), (output,) = reference.inputs, reference.outputs
    sequences = np.random.default_rng(0).integers(-128, 128, (2, 80, 1, 4), np.int8)
    samples = load_data(simulator.graph, {key: sequences}, tmp_path)
    write_quantized_golden(simulator, samples, tmp_path / "golden.npz")
    expected = {key: sequences[0], output: np.stack([reference({key: x})[output] for x in sequences[0]])}
    np.testing.assert_equal(dict(np.load(tmp_path / "golden.npz")), expected)


@pytest.mark.parametrize(("shape", "first_step_count"), [((6,), 6), ((2, 3), 2)])
def test_variable_tensors_are_reset_for_each_sample_of_data_without_steps(tmp_path, shape, first_step_count):
    graph = convert_model(build_model(*FLOAT_CASES["LSTM"]))
    batches = list(load_data(graph, {"t0": make_normal(*shape, BATCH, 4, FEATURES)}, tmp_path).iter_batches())
    assert len(batches) == 6
    assert sum(len(batch.feeds) > 1 for batch in batches) == first_step_count
