import json

import cv2
import numpy as np
import pytest

from support import make_normal
from zooquant.config.dataset import Dataset
from zooquant.config.evaluation import Scoring
from zooquant.config.preprocess import Preprocess
from zooquant.data.labels import read_labels
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Sample
from zooquant.data.signature import Input, Signature
from zooquant.data.transpose import transpose_dataset
from zooquant.errors import ZooError

RGB = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)


@pytest.fixture(autouse=True)
def enter_image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for name in ("a b.png", "c.PNG"):
        cv2.imwrite(f"images/{name}", RGB[..., ::-1])


def store_samples(data, *inputs, preprocess=None, **keys):
    signature = Signature(inputs=[Input(name=n, dtype=d, shape=s) for n, d, s in inputs], outputs=())
    return transpose_dataset(
        DatasetReader(Dataset(data=data, **keys), preprocess and Preprocess(**preprocess), signature), "stored"
    )


def test_image_are_resized_cropped_and_normalized():
    settings = {"short_side": 10, "channel_order": "rgb", "raw_scale": 1, "mean": [0.1, 0.2, 0.3], "std": 0.5}
    samples = store_samples("images", ("x", "float32", (1, 3, 8, 8)), preprocess=settings)
    expected = (cv2.resize(RGB, (20, 10))[1:9, 6:14] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(samples.load_first_feeds()["x"][0].transpose(1, 2, 0), expected, atol=1e-6)
    assert np.load("stored/0.npy").dtype == np.uint8


def test_arrays_of_images_equal_image_files():
    np.savez("a.npz", images=RGB[None], labels=[1])
    input_spec, settings = ("x", "float32", (1, 16, 16, 3)), {"channel_order": "bgr", "keep_aspect_ratio": True}
    from_files = store_samples("images", input_spec, preprocess=settings).load_first_feeds()
    samples = store_samples("a.npz", input_spec, preprocess=settings)
    np.testing.assert_equal(samples.load_first_feeds(), from_files)
    assert samples.index.samples[0].placement == (0, 0.25, 1, 0.5)


def test_color_needs_a_channel_order():
    with pytest.raises(ZooError, match="channel_order"):
        store_samples("images", ("x", "float32", (1, 3, 8, 8)))


def test_raw_files_are_nhwc_numbered_from_one_and_may_be_narrowed():
    np.arange(6, dtype="f").tofile("m.ms.bin_1")
    np.array([7, 8], np.int32).tofile("m.ms.bin_2")
    feeds = store_samples("m.ms.bin", ("x", "float32", (1, 3, 1, 2)), ("ids", "int64", (2,))).load_first_feeds()
    assert (feeds["x"].ravel().tolist(), feeds["ids"].tolist(), feeds["ids"].dtype) == (
        [0, 3, 1, 4, 2, 5],
        [7, 8],
        np.int64,
    )


def test_a_short_last_batch_counts_each_sample_once():
    np.save("a.npy", make_normal(6, 3))
    batches = list(store_samples("a.npy", ("x", "float32", (4, 3))).iter_batches())
    np.testing.assert_equal(np.concatenate([batch.trim(batch.feeds["x"]) for batch in batches]), make_normal(6, 3))


def test_samples_selects_evenly_spaced_indices():
    np.save("a.npy", make_normal(10, 1, 3))
    assert [
        sample.position for sample in store_samples("a.npy", ("x", "float32", (1, 3)), samples=2).index.samples
    ] == [0, 5]


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("a.bin", np.zeros(5, "f"), r"a.bin: has 20 bytes, but input 'x' \(float32 \[1, 3\]\) needs 12"),
        ("a.npy", np.zeros((2, 4)), r"a.npy\[0\]: a sample has shape \[4\]"),
        ("a.npy", np.array([[0, 0, 0], [0, np.nan, 0]]), r"a.npy\[1\]: holds NaN"),
    ],
)
def test_bad_samples_are_named(name, array, message):
    array.tofile(name) if name.endswith("bin") else np.save(name, array)
    with pytest.raises(ZooError, match=message):
        store_samples(name, ("x", "float32", (1, 3)))


def test_a_list_file_gives_labels(tmp_path):
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfimages/c.PNG 4\r\n\r\nimages/a b.png 2\r\n")
    samples = store_samples("list.txt", ("x", "float32", (1, 1, 8, 8))).index.samples
    assert list(map(read_labels(Scoring(), samples), samples)) == [4, 2]


def test_labels_match_by_the_end_of_the_path(tmp_path):
    (tmp_path / "labels.txt").write_text("cat/1.jpg 0\ndog/1.jpg 1\n")
    labels = read_labels(Scoring(labels="labels.txt"), [Sample("val/dog/1.jpg")])
    assert labels(Sample("val/dog/1.jpg")) == 1
    with pytest.raises(ZooError, match=r"no label for val/dog/2.jpg"):
        read_labels(Scoring(labels="labels.txt"), [Sample("val/dog/2.jpg")])


def test_coco_and_yolo_boxes_agree(tmp_path):
    images, categories = [{"id": 9, "file_name": "c.PNG", "width": 40, "height": 20}], [{"id": 3}, {"id": 8}]
    boxes = [{"image_id": 9, "category_id": 8, "bbox": [10, 5, 20, 5]}]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": boxes}))
    (tmp_path / "images/c.txt").write_text("1 0.5 0.375 0.5 0.25\n")
    for path in ("coco.json", "images"):
        labels = read_labels(Scoring(labels=path, detection={"head": "boxes"}), [sample := Sample("images/c.PNG")])
        assert labels(sample).tolist() == [[0.25, 0.25, 0.75, 0.5, 1, 0]]
