"""Recurrent, hashing, sampling and control-flow operators, in specs whose expected values NumPy computes."""

import pytest

from zooquant.config.source import ModelSource
from zooquant.evaluation.specs import run_spec
from zooquant.ir.farmhash import compute_fingerprint64
from zooquant.targets import load_target

PRELUDE = """
import numpy as np
generator, feeds = np.random.default_rng(0), {}
sigmoid = lambda x: 1 / (1 + np.exp(-x))
def add_operand(array, role=Input, kind="TENSOR_FLOAT32", *quantization):
    operand = role("t", (kind, list(np.shape(array)), *quantization))
    feeds[operand] = np.ravel(array).tolist()
    return operand
def add_model(op_type, inputs, outputs):
    wrap = lambda x, role: add_operand(x, role) if isinstance(x, np.ndarray) else x
    Model().Operation(op_type, *(wrap(x, Input) for x in inputs)).To([wrap(y, Output) for y in outputs])
    return Example(feeds)
normal = lambda *shape: generator.normal(size=shape) / 2
omitted = lambda count: [np.zeros(0)] * count
"""
SPECS = {
    "LSTM": """
x, w, r, b, h, c = normal(2, 3), normal(4, 5, 3), normal(4, 5, 5), normal(4, 5), normal(2, 5), normal(2, 5)
i, f, g, o = x @ w.mT + h @ r.mT + b[:, None]
cell = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
y, scratch = sigmoid(o) * np.tanh(cell), IgnoredOutput("scratch", ("TENSOR_FLOAT32", [2, 20]))
add_model("LSTM", [x, *w, *r, *omitted(3), *b, *omitted(2), h, c, 4, 0.0, 0.0], [scratch, y, cell, y])
""",
    "QUANTIZED_16BIT_LSTM": """
w, b, xh = generator.integers(60, 200, (4, 3, 5)), generator.integers(-9999, 9999, (4, 3)), generator.integers(0, 256, (2, 5))
i, f, g, o = ((xh - 128) @ (w - 120).mT + b[:, None]) * 0.004 / 128
cell = sigmoid(i) * np.tanh(g)
activation = lambda x, role=Input: add_operand(x, role, "TENSOR_QUANT8_ASYMM", 2**-7, 128)
weights = [add_operand(part, Input, "TENSOR_QUANT8_ASYMM", 0.004, 120) for part in (*w[..., 3:], *w[..., :3])]
biases = [add_operand(part, Input, "TENSOR_INT32", 0.004 / 128, 0) for part in b]
old, new = (add_operand(np.rint(x * 2048), role, "TENSOR_QUANT16_SYMM", 2**-11, 0) for x, role in ((0 * cell, Input), (cell, Output)))
y = activation(np.rint(sigmoid(o) * np.tanh(cell) * 128 + 128), Output)
add_model("QUANTIZED_16BIT_LSTM", [activation(xh[:, :2]), *weights, *biases, old, activation(xh[:, 2:])], [new, y])
""",
    "SVDF": """
x, w, t, memory = normal(2, 3), normal(4, 3), normal(4, 5), normal(2, 4, 5)
window = np.dstack([memory[..., :-1], x @ w.T])
shifted, y = np.dstack([window[..., 1:], np.zeros((2, 4))]), (window * t).reshape(2, 2, -1).sum(2)
add_model("SVDF", [x, w, t, *omitted(1), memory.reshape(2, -1), 2, 0], [shifted.reshape(2, -1), y])
""",
    "HASHTABLE_LOOKUP": """
rows, integers = normal(3, 2), lambda x: add_operand(x, Input, "TENSOR_INT32")
hits = add_operand([1, 0, 1], Output, "TENSOR_QUANT8_ASYMM", 1.0, 0)
add_model("HASHTABLE_LOOKUP", [integers([9, 5, -2]), integers([-2, 4, 9]), rows], [rows[[2, 0, 0]] * [[1], [0], [1]], hits])
""",
    "LSH_PROJECTION": """
from zooquant.ir.farmhash import compute_fingerprint64
seeds, x = normal(3, 4).astype("f4"), np.array([[7, -1]], "i4")
bits = np.reshape([compute_fingerprint64(seed.tobytes() + x.tobytes()) < 2**63 for seed in seeds.flat], (3, 4))
y = add_operand(bits @ [8, 4, 2, 1] + [0, 16, 32], Output, "TENSOR_INT32")
add_model("LSH_PROJECTION", [seeds, add_operand(x, Input, "TENSOR_INT32"), *omitted(1), 3], [y])
""",
    "RANDOM_MULTINOMIAL": """
y = IgnoredOutput("y", ("TENSOR_INT32", [2, 4000]))
add_model("RANDOM_MULTINOMIAL", [3 * normal(2, 6), 4000, [1, 2]], [y]).WithMultinomialDistributionTolerance(0.03)
""",
    "WHILE": """
Value, Count = ("TENSOR_FLOAT32", [2]), ("TENSOR_INT32", [1])
x, i, n, result = Input("x", Value), Input("i", Count), Input("n", Count), Output("result", ("TENSOR_BOOL8", [1]))
condition = Model().IdentifyInputs(x, i, n).Operation("LESS", i, n).To(result)
body = Model().IdentifyInputs(x, i, n).Operation("ADD", x, x, 0).To(Output("y", Value))
body.Operation("ADD", i, [1], 0).To(Output("j", Count))
count = add_operand([3], Input, "TENSOR_INT32")
example = add_model("WHILE", [condition, body, np.array([1.5, -2]), [0], count], [np.array([12, -16])])
example.AddVariations(DataTypeConverter("quant8", scale=0.5, zeroPoint=100))
""",
    "IF": """
x, y = Input("x", ("TENSOR_FLOAT32", [2])), Output("y", ("TENSOR_FLOAT32", [2]))
branches = [Model().Operation(op_type, x, [3.0], 0).To(y) for op_type in ("ADD", "MUL")]
example = add_model("IF", [add_operand([0], Input, "TENSOR_BOOL8"), *branches, np.array([1, -2])], [np.array([3, -6])])
example.AddVariations(DataTypeConverter("quant8", scale=0.5, zeroPoint=100))
""",
}


def run_cases(tmp_path, text):
    (path := tmp_path / "toy.mod.py").write_text(PRELUDE + text)
    return run_spec(ModelSource(model=str(path)), load_target("nnapi"))["cases"]


@pytest.mark.parametrize("name", SPECS)
def test_spec_passes(tmp_path, name):
    for case in run_cases(tmp_path, SPECS[name]):
        assert case["status"] == "pass", case["message"]
        assert "quant8" not in case["case"] or not case["float_operators"]


def test_distribution_tolerance_is_checked(tmp_path):
    (case,) = run_cases(tmp_path, SPECS["RANDOM_MULTINOMIAL"].replace("0.03", "0.001"))
    assert case["status"] == "fail"
    assert "from its probability" in case["message"]


def test_endless_loop_fails_when_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("zooquant.frontends.nnapi.control_flow.MAX_ITERATIONS", 2)
    case, _ = run_cases(tmp_path, SPECS["WHILE"])
    assert case["status"] == "error"
    assert "RequireLoopExit" in case["message"]


def test_fingerprint_equals_farmhash():
    """Each length takes another branch. The values are those of pyfarmhash 0.5.1."""
    expected = {
        5: 13024315463276085577, 12: 11517357035142004093, 20: 10220892904819695849, 40: 645241335607543436,
        64: 17691551913807367243, 65: 14313328211205373374, 128: 2037963038260878803, 200: 525935771297148851,
    }  # fmt: skip
    assert {length: compute_fingerprint64(bytes(range(length))) for length in expected} == expected
