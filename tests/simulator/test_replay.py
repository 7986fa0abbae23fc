"""A tape repeats exactly what a function did, or calls the function. Random graphs are in `test_random_graphs.py`."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

from support import assert_replay_is_exact, convert_onnx_text, create_simulator, make_normal, make_random_feeds
from zooquant.errors import ZooError
from zooquant.ir.state import declare_state
from zooquant.simulator.conversions import _half_away, _half_even
from zooquant.simulator.kernels.elementwise import _combine, _look_up, combine, look_up
from zooquant.simulator.native_calls import merge_native_calls
from zooquant.simulator.replay import WARM_UP_CALLS
from zooquant.simulator.tracing import Tape, TraceError

TABLE = np.arange(256, dtype=np.uint8)[::-1].copy()


def look_up_into_untraced_array(x):
    _look_up(TABLE, x.ravel(), y := np.empty(x.size, np.uint8))
    result = np.empty_like(x)
    result[...] = y.reshape(x.shape) // 2
    return result


def assign_by_index_array(x):
    y = x.copy()
    y[[1, 0]] = x
    return y


def shift_in_place(x):
    y = x.copy().ravel()
    y[1:] = y[:-1]
    return y


TRACEABLE = {
    "overlapping copy": shift_in_place,
    "kernel": lambda x: look_up(TABLE, x[:, ::2].transpose()),
    "copying reshape": lambda x: x.transpose().reshape(-1, 2),
    "concatenate": lambda x: np.concatenate([x[::-1], np.ones((2, 1), np.int16), x], -1),
    "split": lambda x: np.split(x.astype(np.float32), [1], 1)[1],
    "take": lambda x: x.take([2, 0], 1)[[1, 0]].repeat(2, 0),
}
UNTRACEABLE = {
    "arithmetic": lambda x: look_up(TABLE, x + 1),
    "comparison": lambda x: x[::-1] if (x[:1, :1] == 0) else x,
    "truth value": lambda x: x[::-1] if x[:1, :1] else x,
    "scalar": lambda x: x.take([int(x[0, 0]) % 4], 1),
    "conversion": lambda x: np.asarray(x)[::-1],
    "traced index": lambda x: x[0].take(x[:1, 0]),
    "Fortran order": lambda x: x.reshape(4, 2, order="F"),
    "untraced kernel output": look_up_into_untraced_array,
    "index array assignment": assign_by_index_array,
}


@pytest.mark.parametrize("name", TRACEABLE | UNTRACEABLE)
def test_a_tape_follows_its_input(name):
    function, tape = mock.Mock(wraps=(TRACEABLE | UNTRACEABLE)[name]), Tape()
    x = np.arange(8, dtype=np.uint8).reshape(2, 4)
    y = tape.trace(function, tape.wrap(x))._array
    x[...] = [[3, 200, 17, 90], [5, 1, 255, 64]]
    function.reset_mock()
    for call, arguments in merge_native_calls(tape.calls):
        call(*arguments)
    assert function.called == (name in UNTRACEABLE)
    np.testing.assert_array_equal(y, function(x), strict=True)


def test_memory_is_reused_only_when_no_view_is_left():
    def run_chain(x):
        kept = look_up(TABLE, x)[1:].transpose()
        for _ in range(9):
            x = look_up(TABLE, x).copy()
        return np.concatenate([kept, x.transpose()], 1)

    tape, x = Tape(), np.zeros((3, 2), np.uint8)
    y = tape.trace(run_chain, tape.wrap(x))._array
    x[...] = [[1, 2], [3, 4], [5, 6]]
    for call, arguments in merge_native_calls(tape.calls):
        call(*arguments)
    np.testing.assert_array_equal(y, run_chain(x))
    assert 0 < len({arguments[-1].ctypes.data for function, arguments in tape.calls if function is _look_up}) <= 5


def test_a_result_of_another_shape_is_an_error():
    tape, x = Tape(), np.array([1, 2], np.uint8)
    tape.trace(np.unique, tape.wrap(x))
    x[...] = 1
    with pytest.raises(TraceError):
        tape.calls[0][0]()


def test_an_exception_in_a_native_call_is_raised():
    @numba.njit
    def require_positive(x):
        if x[0] <= 0:
            raise ValueError

    require_positive(x := np.ones(1))
    ((call, arguments),) = merge_native_calls([(require_positive, (x,))])
    call(*arguments)
    x[0] = 0
    with pytest.raises(TraceError):
        call(*arguments)


def test_closures_of_one_kernel_have_distinct_symbols():
    """Otherwise only a counter distinguishes them, which repeats in a cache that several processes filled."""
    names = set()
    for formula in (_half_even, _half_away):
        combine(formula, x := np.ones(1, np.float32), x, np.ones(2, np.float32), (0, 255), "uint8")
        names |= {compiled.fndesc.qualname for compiled in _combine(formula).overloads.values()}
    assert len(names) == 2


def test_the_layers_of_small_models_run_without_python():
    graph = convert_onnx_text(
        """(float[1,4,6,6] x) => (y) {
            a = Conv<pads=[1,1,1,1]>(x, w) b = Tanh(a) c = Mul(b, gain) d = Add(c, x) e = Concat<axis=1>(d, x)
            f = Conv<group=8>(e, depthwise) g = MaxPool<kernel_shape=[2,2]>(f) h = GlobalAveragePool(g)
            i = Flatten(h) j = Gemm(i, matrix) y = Softmax(j)
        }""",
        w=make_normal(4, 4, 3, 3), gain=make_normal(4, 1, 1), depthwise=make_normal(8, 1, 3, 3), matrix=make_normal(8, 3),
    )  # fmt: skip
    steps = [make_random_feeds(graph, seed) for seed in range(3)]
    (recording,) = assert_replay_is_exact(create_simulator(graph, "tflite", steps), steps)
    assert {function.__name__ for function, _ in recording.calls} <= {"_run_calls", "copyto"}


@pytest.mark.parametrize("target", ["tflite", "onnx", "cv18xx"])
def test_states_that_are_views_of_each_other(target):
    graph = convert_onnx_text(
        """(float[1,4] x, float[1,4] a, float[1,4] b) => (y, next_a, next_b) {
            y = Transpose(b) next_a = Add(x, b) next_b = Identity(a)
        }"""
    )
    simulator = create_simulator(graph, target, [make_random_feeds(graph)])
    for name in "ab":
        declare_state(simulator.graph, name, f"next_{name}")
    steps = [{"x": make_normal(1, 4, seed=step)} if step % 4 else make_random_feeds(graph, step) for step in range(14)]
    assert_replay_is_exact(simulator, steps)


def test_an_invalid_index_names_its_layer_after_recording():
    graph = convert_onnx_text("(float[3,2] x, float[1] i) => (y) { k = Cast<to=7>(i) y = Gather(x, k) }")
    feeds = {"x": make_normal(3, 2), "i": np.ones(1, np.float32)}
    simulator = create_simulator(graph, "tflite", [feeds])
    for _ in range(WARM_UP_CALLS + 1):
        simulator(feeds)
    assert simulator.replays.recordings
    with pytest.raises(ZooError, match="Gather"):
        simulator(feeds | {"i": np.full(1, 7, np.float32)})


def test_threads_share_a_simulator():
    graph = convert_onnx_text("(float[64,64] x) => (y) { y = MatMul(x, w) }", w=make_normal(64, 64))
    steps = [make_random_feeds(graph, seed) for seed in range(8 * WARM_UP_CALLS)]
    simulator = create_simulator(graph, "tflite", steps[:2])
    with ThreadPoolExecutor(4) as pool:
        actual = [outputs["y"] for outputs in pool.map(simulator, steps)]
    np.testing.assert_array_equal(actual, [simulator(feeds, keep_all=True)["y"] for feeds in steps])
    assert simulator.replays.recordings


def test_a_replay_that_differs_from_its_recording_is_discarded(monkeypatch):
    graph = convert_onnx_text("(float[4,8] x) => (y) { y = MatMul(x, w) }", w=make_normal(8, 8))
    feeds = make_random_feeds(graph)
    simulator = create_simulator(graph, "tflite", [feeds])

    monkeypatch.setattr("zooquant.simulator.replay.merge_native_calls", lambda calls: calls[1:])  # skips a kernel
    first, *later = (simulator(feeds)["y"] for _ in range(WARM_UP_CALLS + 2))
    assert not simulator.replays.recordings
    assert all(np.array_equal(first, y) for y in later)
