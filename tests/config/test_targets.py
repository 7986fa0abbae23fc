import pytest

from zooquant.errors import ZooError
from zooquant.lowering.backend import load_backend
from zooquant.targets import load_target


@pytest.mark.parametrize(
    "text",
    [
        "extends: tflite\nfuse: [Softmxa]",
        "extends: tflite\nsame_scale: [Softmxa]",
        "extends: tflite\nfloat_operators: [Softmxa]",
        "extends: tflite\nfloat_with_constant: [Softmxa]",
        "extends: tflite\nrecipes: {Softmxa: tflite}",
        "extends: tflite\nfixed_ranges: {Softmxa: [0, 1]}",
        "extends: tflite\nweights: {per_tensor: [Softmxa]}",
        "extends: tflite\nrounding: {operators: {Softmxa: wide}}",
        "extends: cv18xx\nthresholds: {forward: [Softmxa]}",
        "extends: cv18xx\nbfloat16: {operators: [Softmxa]}",
        "extends: cv18xx\nbfloat16: {tables: {Softmxa: 8}}",
    ],
)
def test_a_misspelt_operator_is_refused(tmp_path, text):
    (tmp_path / "chip.yaml").write_text(text)
    with pytest.raises(ZooError, match=r"'Softmxa'.*'Softmax'"):
        load_backend(load_target(str(tmp_path / "chip.yaml")))
