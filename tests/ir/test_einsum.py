"""Einsum as MatMul."""

import numpy as np
import pytest

from support import convert_onnx_text, list_op_types, make_random_feeds
from zooquant.ir.runner import FloatRunner


@pytest.mark.parametrize(
    ("equation", "left", "right", "is_converted"),
    [
        ("bhqd,bhkd->bhqk", "1,2,3,4", "1,2,5,4", True),
        ("bqhd,bkhd->bhkq", "1,3,2,4", "1,5,2,4", True),
        ("abcd,cde->abe", "1,3,2,4", "2,4,5", True),
        ("...ij,...jk->...ik", "2,3,4,5", "2,3,5,6", True),
        ("...j,jk->...k", "2,3,5", "5,6", True),
        ("bij,bjk->bk", "1,3,4", "1,4,5", False),
        ("ii,ij->j", "3,3", "3,4", False),
    ],
)
def test_a_product_of_two_tensors_becomes_a_matmul(equation, left, right, is_converted):
    text = f'(float[{left}] a, float[{right}] b) => (y) {{ y = Einsum<equation="{equation}">(a, b) }}'
    graph = convert_onnx_text(text)
    feeds = make_random_feeds(graph)
    assert ("Einsum" not in list_op_types(graph)) == is_converted
    np.testing.assert_allclose(FloatRunner(graph)(feeds)["y"], np.einsum(equation, feeds["a"], feeds["b"]), atol=1e-5)
