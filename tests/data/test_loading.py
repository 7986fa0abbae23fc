import numpy as np
import pytest

from support import make_normal
from zooquant.config.evaluation import Scoring
from zooquant.config.preprocess import Preprocess
from zooquant.data.labels import read_labels
from zooquant.data.loading import load_samples
from zooquant.data.signature import Input, Signature
from zooquant.errors import ZooError


def make_signature(**shapes):
    return Signature(
        inputs=[Input(name=name, dtype="float32", shape=shape) for name, shape in shapes.items()], outputs=()
    )


def stack_feeds(samples, name):
    return np.stack([batch.feeds[name] for batch in samples.iter_batches()])


def test_arrays_batches_and_files_give_the_same_samples_labels_and_outliers(tmp_path):
    x, labels = make_normal(12, 3), np.arange(12)
    x[4] *= 1000
    x.flags.writeable = False
    np.savez(tmp_path / "x.npz", x=x, labels=labels)
    forms = {
        "path": tmp_path / "x.npz",
        "arrays": {"x": x, "labels": labels},
        "batches": ({"x": x[part], "labels": labels[part]} for part in np.split(labels, [1, 8])),
        "samples": [{"x": row, "labels": label} for row, label in zip(x, labels, strict=True)],
    }
    for form, data in forms.items():
        samples = load_samples(data, make_signature(x=(1, 3)), None, tmp_path / form, max_count=6)
        np.testing.assert_equal(stack_feeds(samples, "x")[:, 0], x[::2])
        assert samples.index.outliers == (2,)
        entries = samples.index.samples
        assert list(map(read_labels(Scoring(), entries), entries)) == list(labels[::2])


def test_batches_may_feed_whole_inputs_without_a_common_batch_axis(tmp_path):
    x, state = make_normal(4, 1, 3), make_normal(4, 2, 1, 5)
    batches = [{"file": row, "state": value} for row, value in zip(x, state, strict=True)]
    samples = load_samples(batches, make_signature(file=(1, 3), state=(2, 1, 5)), None, tmp_path)
    np.testing.assert_equal([stack_feeds(samples, "file"), stack_feeds(samples, "state")], [x, state])


def test_a_generator_may_reuse_its_buffer_for_images(tmp_path):
    def generate_batches():
        buffer = np.empty((2, 6, 6, 3), np.uint8)
        for value in (10, 20):
            buffer[:] = value
            yield {"x": buffer}

    preprocess = Preprocess(channel_order="rgb", mean=[5])
    samples = load_samples(generate_batches(), make_signature(x=(1, 3, 4, 4)), preprocess, tmp_path)
    assert stack_feeds(samples, "x").mean(axis=(1, 2, 3, 4)).tolist() == [5, 5, 15, 15]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [[0, 0, 0], [0, np.nan, 0]]}, r"^data\[1\]: .*NaN"),
        ({"x": [[0], [0, 0]]}, "'x' is not an array"),
        (np.zeros((2, 3)), "not ndarray"),
        ([(1, 2)], "not tuple"),
        ([], "no batches"),
        ([{"x": np.zeros((2, 3))}, {"x": np.zeros((2, 4))}], r"shape \[4\] in batch 1"),
        ([{"x": np.zeros((2, 3))}, {"y": np.zeros((2, 3))}], "batch 1 has the keys"),
    ],
)
def test_invalid_data_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(ZooError, match=message):
        load_samples(data, make_signature(x=(1, 3)), None, tmp_path)
