"""The tasks of audio and text models, and padding. Expected scores are computed here from the models' outputs."""

import numpy as np
import onnx
import pytest

import zooquant
from support import make_normal, parse_onnx_model
from zooquant.commands.inspect import inspect_model
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.ir.padding import Padding
from zooquant.ir.session import open_session
from zooquant.metrics.tasks.ctc import compute_edit_distance

SIZE = 8  # the length of a sequence and the width of a token, so that shapes do not reveal the token axis
ATTENTION = """(int64[1,8] input_ids, int64[1,8] attention_mask) => (y) {
    x = Gather(table, input_ids)
    keys = Transpose<perm=[0,2,1]>(x)
    scores = MatMul(x, keys)
    mask = Cast<to=1>(attention_mask)
    excluded = Sub(one, mask)
    bias = Mul(excluded, minimum)
    masked = Add(scores, bias)
    weights = Softmax(%s)
    context = MatMul(weights, x)
    y = MatMul(context, w)
}"""
RUNNING_SUM = "(float[1,%d] x, float[1,%d] s) => (y, t) { d = Mul(s, decay) t = Add(d, x) y = MatMul(t, w) }"


def load_text(directory, text, weights, **settings):
    onnx.save(parse_onnx_model(text, **weights), directory / "model.onnx")
    return zooquant.load_model(directory / "model.onnx", **settings)


def load_attention(directory, softmax_input="masked"):
    table = make_normal(SIZE, SIZE) / 2
    table[0] *= 40  # the padding token
    weights = {"table": table, "w": make_normal(SIZE, SIZE, seed=1), "one": 1.0, "minimum": -1e9}
    return load_text(directory, ATTENTION % softmax_input, weights)


def make_tokens(count, padding_token):
    random = np.random.default_rng(0)
    mask = (np.arange(SIZE) < random.integers(2, SIZE + 1, (count, 1))).astype(int)
    return {"input_ids": np.where(mask, random.integers(1, SIZE, mask.shape), padding_token), "attention_mask": mask}


def compute_perplexity(logits, targets):
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    return np.exp(-np.log(probabilities[np.arange(len(targets)), targets]).mean())


def test_padding_counts_in_no_range_and_no_metric(tmp_path):
    model, results = load_attention(tmp_path), []
    axes = Padding.from_graph(model.graph).token_axes
    assert (axes["x"], axes["keys"], axes["scores"], axes["y"]) == ([1], [2], [1, 2], [1])
    for data in (make_tokens(12, 0), make_tokens(12, 3)):
        quantized = zooquant.quantize_model(model, data, "nnapi")
        result = zooquant.compare_models(model, quantized, data, task="language_model", layer_samples=2)
        results.append((quantized.scales["scores"], quantized.scales["y"], result.sqnr_db, result.quantized_score))
    assert results[0] == results[1]
    logits, has_next = zooquant.run_model(model, data)["y"], data["attention_mask"][:, 1:] == 1
    expected = compute_perplexity(logits[:, :-1][has_next], data["input_ids"][:, 1:][has_next])
    assert (result.metric, result.higher_is_better) == ("perplexity", False)
    assert result.float_score == pytest.approx(expected, 1e-5)
    unshifted = np.where(data["attention_mask"], data["input_ids"], -100)
    with_labels = zooquant.compare_models(model, quantized, data, task="language_model", labels=unshifted)
    assert with_labels.float_score == result.float_score


def test_tokens_that_a_mask_does_not_exclude_are_no_padding(tmp_path):
    assert Padding.from_graph(load_attention(tmp_path, "scores").graph) == Padding()


def test_a_language_model_with_state_predicts_the_next_step(tmp_path):
    text = """(int64[1,1] token, float[1,3,4] cache) => (y, next_cache) {
        x = Gather(table, token) joined = Concat<axis=1>(cache, x) next_cache = Slice(joined, start, end, start)
        flat = Flatten(joined) y = MatMul(flat, w) }"""
    weights = {"table": make_normal(6, 4), "w": make_normal(16, 6) / 4, "start": [1], "end": [4]}
    model = load_text(tmp_path, text, weights, state={"cache": "next_cache"})
    data = {"token": np.random.default_rng(0).integers(0, 6, (4, 10, 1))}
    quantized = zooquant.quantize_model(model, data, "nnapi", method="minmax")
    result = zooquant.compare_models(model, quantized, data, task="language_model")
    expected, actual = (zooquant.run_model(each, data)["y"] for each in (model, quantized))
    perplexity = compute_perplexity(actual[:, :-1].reshape(-1, 6), data["token"][:, 1:].ravel())
    assert result.quantized_score == pytest.approx(perplexity, 1e-5)
    assert result.top1_agreement == pytest.approx(100 * np.mean(expected.argmax(-1) == actual.argmax(-1)))


DECODER = """(int64[1,N] input_ids, int64[1,M] attention_mask, int64[1,N] position_ids, float[1,P,4] past_key)
    => (logits, present_key) {
    words = Gather(table, input_ids) offsets = Gather(position_table, position_ids) x = Add(words, offsets)
    present_key = Concat<axis=1>(past_key, x) keys = Transpose<perm=[0,2,1]>(present_key) scores = MatMul(x, keys)
    mask = Cast<to=9>(attention_mask) masked = Where(mask, scores, minimum) weights = Softmax(masked)
    context = MatMul(weights, present_key) logits = MatMul(context, w)
}"""
DECODER_WEIGHTS = {
    "table": make_normal(6, 4), "position_table": make_normal(12, 4), "w": make_normal(4, 6), "minimum": -1e9,
}  # fmt: skip


@pytest.mark.parametrize("token_count", [1, 2])
def test_a_growing_cache_becomes_a_sliding_window(tmp_path, token_count):
    shapes = {"input_ids": [1, token_count], "position_ids": [1, token_count], "attention_mask": [1, 4 + token_count]}
    settings = {"shapes": shapes | {"past_key": [1, 4, 4]}, "state": {"past_key": "present_key"}}
    model = load_text(tmp_path, DECODER, DECODER_WEIGHTS, **settings)
    data = {"input_ids": np.random.default_rng(0).integers(0, 6, (3, 12 // token_count, token_count))}
    session, expected = open_session(str(tmp_path / "model.onnx")), []
    for sequence in data["input_ids"]:
        past = np.zeros((1, 0, 4), np.float32)
        for tokens, positions in zip(sequence, np.arange(12).reshape(sequence.shape), strict=True):
            mask = np.ones((1, past.shape[1] + token_count), np.int64)
            feeds = {"input_ids": [tokens], "position_ids": [positions], "attention_mask": mask, "past_key": past}
            logits, present = session.run(None, feeds)
            expected, past = [*expected, logits], present[:, -4:]
    np.testing.assert_allclose(zooquant.run_model(model, data)["logits"].ravel(), np.ravel(expected), atol=1e-5)
    if token_count == 1:
        quantized = zooquant.quantize_model(model, data, "tflite", method="minmax")
        result = zooquant.compare_models(model, quantized, data, task="language_model", layer_samples=1)
        logits = np.reshape(expected, (3, 12, 6))[:, :-1].reshape(-1, 6)
        assert result.float_score == pytest.approx(compute_perplexity(logits, data["input_ids"][:, 1:].ravel()), 1e-5)
        assert result.verified and result.sqnr_db > 25


def test_inspect_proposes_a_growing_cache(tmp_path):
    onnx.save(parse_onnx_model(DECODER, **DECODER_WEIGHTS), path := tmp_path / "model.onnx")
    text = inspect_model(ModelSource(model=str(path)))
    assert "attention_mask: [1, 64], position_ids: [1, 1], past_key: [1, 63, 4]" in text
    assert "state: {past_key: present_key}" in text


def test_a_growing_cache_with_constant_positions_is_refused(tmp_path):
    shapes = {"input_ids": [1, 1], "position_ids": [1, 1], "attention_mask": [1, 5], "past_key": [1, 4, 4]}
    settings = {"shapes": shapes, "state": {"past_key": "present_key"}, "constants": {"position_ids": 0}}
    with pytest.raises(ZooError, match="needs the inputs attention_mask and position_ids"):
        load_text(tmp_path, DECODER, DECODER_WEIGHTS, **settings)


@pytest.fixture(scope="module")
def streaming_models(tmp_path_factory):
    weights = {"decay": 0.01, "w": np.eye(3)}
    model = load_text(tmp_path_factory.mktemp("sum"), RUNNING_SUM % (3, 3), weights, state={"s": "t"})
    return model, zooquant.quantize_model(model, {"x": 3 * make_normal(4, 30, 3)}, "nnapi", method="minmax")


def test_binary_rates_per_frame_and_per_clip(streaming_models):
    data = {"x": 2 * make_normal(6, 5, 3, seed=1)}
    probabilities = 1 / (1 + np.exp(-zooquant.run_model(streaming_models[1], data)["y"][:, :, 0]))
    frame_labels = data["x"] + make_normal(6, 5, 3, seed=2) > 2
    for labels, scores in ((frame_labels, probabilities), (frame_labels.any(1), probabilities.max(1))):
        limits = {"max_false_accept_rate": 1}
        result = zooquant.compare_models(
            *streaming_models, data, task="binary", threshold=0.7, labels=labels, limits=limits
        )
        false_accepts, false_rejects = 100 * np.mean(scores[~labels] >= 0.7), 100 * np.mean(scores[labels] < 0.7)
        assert (result.false_accept_rate, result.false_reject_rate) == pytest.approx((false_accepts, false_rejects))
        assert result.quantized_score == pytest.approx(100 - (false_accepts + false_rejects) / 2)
        assert "above max_false_accept_rate 1" in result.message
    result = zooquant.compare_models(*streaming_models, data, task="binary")
    assert (result.status, result.labels, result.top1_agreement) == ("pass", "float", result.second_quantized_score)


def test_ctc_decodes_whole_sequences(streaming_models, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for name, path in {"first": [1, 1, 0, 1, 2, 2], "second one": [0, 2, 0]}.items():
        np.save(clips / f"{name}.npy", 3 * np.eye(3)[path])
    (tmp_path / "alphabet.txt").write_text('#\n"\n')
    (tmp_path / "texts.txt").write_text('first ##"\nsecond one.npy #"\n')
    files = {"labels": tmp_path / "texts.txt", "alphabet": tmp_path / "alphabet.txt"}
    result = zooquant.compare_models(*streaming_models, clips, task="ctc", **files, limits={"max_score": 15})
    assert (result.metric, result.quantized_score, result.second_quantized_score) == ("character_error_rate", 20, 50)
    assert "above max_score 15" in result.message
    result = zooquant.compare_models(*streaming_models, clips, task="ctc", labels=[[1, 1, 2], [2, 0, -1]])
    assert (result.status, result.quantized_score) == ("pass", 0)
    result = zooquant.compare_models(*streaming_models, clips, task="ctc", labels=[[-1, -1, 2], [1, 0, -1]])
    assert "chance level" in result.message
    assert zooquant.compare_models(*streaming_models, clips, task="ctc").quantized_score == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"), [("kitten", "sitting", 3), ("", "ab", 2), ("ab", "", 2), ("abcd", "xxabc", 3)]
)
def test_edit_distance(first, second, expected):
    assert compute_edit_distance(np.array(list(first), "U1"), np.array(list(second), "U1")) == expected
