from contextvars import copy_context

import numpy as np

from support import convert_onnx_text, make_normal, make_random_feeds
from tflite_files import quantize
from zooquant.data.samples import Batch
from zooquant.evaluation.layers import compare_layers
from zooquant.evaluation.suggestions import OverrideTester, check_blame
from zooquant.ir.runner import count_usable_threads
from zooquant.simulator.executor import Simulator
from zooquant.threads import thread_count

TEXT = "(float[1,3,24,24] x) => (y) { a = Conv(x, u) b = Relu(a) c = Conv(b, v) d = Tanh(c) y = Conv(d, w) }"


def quantize_and_compare(count):
    thread_count.set(count)
    graph = convert_onnx_text(TEXT, u=make_normal(8, 3, 3, 3), v=make_normal(8, 8, 3, 3), w=make_normal(4, 8, 1, 1))
    feeds = [make_random_feeds(graph, seed) for seed in range(20)]
    model = quantize(graph, "tflite", feeds, "auto")
    rows = compare_layers(graph, Simulator(model), [Batch(batch, [None], 1) for batch in feeds[:8]])
    return model.table, rows, check_blame(OverrideTester(model, rows, feeds[:4], is_fitted=True), rows, "xabcdy")


def test_results_do_not_depend_on_the_thread_count():
    (table, *columns), (threaded_table, *threaded_columns) = (
        copy_context().run(quantize_and_compare, n) for n in (1, 3)
    )
    assert table.activations == threaded_table.activations
    assert all(np.array_equal(x.values, threaded_table.constants[key].values) for key, x in table.constants.items())
    assert all(columns)
    assert columns == threaded_columns


def test_random_operators_and_large_activations_get_one_thread():
    bodies = {"y = Neg(x)": 10, "r = RandomNormalLike(x) y = Add(x, r)": 10, "y = Abs(x)": 2**25}
    graphs = (convert_onnx_text(f"(float[{size}] x) => (y) {{ {body} }}") for body, size in bodies.items())
    assert [count_usable_threads(graph, 4) for graph in graphs] == [4, 1, 1]
