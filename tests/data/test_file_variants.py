"""Hand-written and exported variants of a file give the clean file's result, or an error that names the cause."""

import pickle
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from zooquant.config.dataset import Dataset, list_entries
from zooquant.config.evaluation import Scoring
from zooquant.config.preprocess import Preprocess
from zooquant.config.zoo import load_zoo
from zooquant.data.labels import read_labels
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Sample
from zooquant.data.signature import Input, Signature
from zooquant.errors import ZooError

NAMES = ["my images/été 1.png", "my images/b #2.jpg"]
COLORS = np.random.default_rng(0).integers(0, 256, (4, 3), np.uint8)
INDICES = np.arange(4, dtype=np.uint8).reshape(2, 2).repeat(16, 0).repeat(24, 1)
RGB = COLORS[INDICES]


@pytest.fixture(autouse=True)
def enter_image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my images").mkdir()
    for name in NAMES:
        Image.fromarray(RGB).save(name)


def write_file(text, name="list.txt"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def make_reader(data, shape=(1, 3, 32, 48), preprocess=None, **keys):
    signature = Signature(inputs=[Input(name="x", dtype="float32", shape=shape)], outputs=())
    return DatasetReader(Dataset(data=data, **keys), preprocess, signature)


def get_labels(samples, **scoring):
    return [label.tolist() for label in map(read_labels(Scoring(**scoring), samples), samples)]


LISTS = {
    "clean": "{0} 3\n{1} 10\n",
    "windows": "\ufeff{0} 3\r\n\r\n{1} 10",
    "old mac": "{0} 3\r{1} 10\r",
    "comments": "# images\n  {0}   3  # a cat.jpg\n  # more\n{1}\t10 #dog\n",
    "header": "path class\n{0} 3\n{1} 10\n",
    "title": 'Validation set,\n,\n"File Name","Label"\n"{0}","3"\n"{1}","10"\n,\n',
    "semicolons": "image;class;\n{0};3,0;\n{1};10,0;\n",
    "pandas": ",label,path,note\n0,3.0,{0},x\n1,10.0,{1},y\n",
}


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.parametrize(
    "transform_name",
    [str, str.upper, lambda name: name.replace("/", "\\"), lambda name: "./" + unicodedata.normalize("NFD", name)],
)
def test_lists_and_labels(form, transform_name):
    path = write_file(LISTS[form].format(*map(transform_name, NAMES)))
    samples = make_reader(path).samples
    assert [sample.file for sample in samples] == NAMES
    assert get_labels(samples) == get_labels(list(map(Sample, NAMES)), labels=path) == [3, 10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{NAMES[0]} 3\n".encode("cp1252"), "list.txt, line 1: this is not UTF-8"),
        ("a.png 3\n".encode("utf-16"), "list.txt, line 1: this is not UTF-8"),
        ("a.png 3\nb.png 3 1\n", "line 2: the class '3 1' is not a whole number"),
        ("a.png cat\n", "line 1: the class 'cat' is not a whole number"),
        ("a.png 1\na.png 2\n", "several labels fit"),
        ("cat/a.png 1\n", "no label for dog/a.png"),
        ("0\n1\n2\n", "has 3 labels, which is not one for each sample"),
    ],
)
def test_ambiguous_labels_are_refused(text, message):
    with pytest.raises(ZooError, match=message):
        get_labels([Sample("cat/a.png"), Sample("dog/a.png")], labels=write_file(text))


def test_a_lists_bad_class_is_named_by_its_line():
    with pytest.raises(ZooError, match=r"list.txt, line 2: the class 'cat' is not a whole number"):
        get_labels(make_reader(write_file(f"{NAMES[0]} 1\n{NAMES[1]} cat")).samples)


def test_labels_without_names_match_by_position():
    np.save("x.npy", np.zeros((4, 2), "f"))
    assert get_labels(make_reader("x.npy", (1, 2), samples=2).samples, labels=write_file("label\n5\n6\n7\n8\n")) == [
        5,
        7,
    ]
    with pytest.raises(ZooError, match="does 10 come before 2"):
        get_labels([Sample("10.png"), Sample("2.png")], labels=write_file("5\n6\n"))


@pytest.mark.parametrize(
    "text",
    [
        "a.png,1,0.5,0.25,0.5,0.25\n",
        "\ufeffImage;Class_ID;X_Center;Y_Center;Width;Height\r\na.png;1;0,5;0,25;0,5;0,25\r\n",
        "w\th\tcx\tcy\tlabel\tfile\n0.5\t0.25\t0.5\t0.25\t1\ta.png\n",
        "a.png 1 .5 .25 .5 .25\n",
    ],
)
def test_box_tables(text):
    boxes = get_labels([Sample("a.png")], labels=write_file(text, "boxes.csv"), detection={"head": "boxes"})
    assert boxes == [[[0.25, 0.125, 0.75, 0.375, 1, 0]]]


def test_corners_are_not_read_as_centers():
    path = write_file("image,class,xmin,ymin,xmax,ymax\na.png,1,0.1,0.1,0.5,0.5\n", "boxes.csv")
    with pytest.raises(ZooError, match=r"line 1: expected the columns .* not corners"):
        get_labels([Sample("a.png")], labels=path, detection={"head": "boxes"})


def test_other_file_types_in_a_directory_are_skipped():
    for name in ("Thumbs.db", "notes.txt", "._b.jpg", "mean.npy"):
        Path("my images", name).touch()
    Path("my images/again").symlink_to(".")
    assert [str(entry.files[0]) for entry in list_entries("my images")] == sorted(NAMES)


def make_palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(COLORS.tobytes())
    return image


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotate 90 degrees clockwise
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, quality=100, subsampling=0)


GREY = np.repeat(RGB[..., :1], 3, 2)
IMAGES = {
    "rgba.png": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), RGB),
    "palette.png": (lambda path: make_palette_image().save(path), RGB),
    "palette.gif": (lambda path: make_palette_image().save(path), RGB),
    "gray.png": (lambda path: Image.fromarray(RGB[..., 0]).save(path), GREY),
    "gray alpha.png": (lambda path: Image.fromarray(RGB[..., 0]).convert("LA").save(path), GREY),
    "16-bit.png": (lambda path: Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(path), GREY),
    "16-bit.tif": (lambda path: Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(path), GREY),
    "cmyk.jpg": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path, quality=100), RGB),
    "cmyk.tif": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path), RGB),
    "rotated.jpg": (save_rotated, RGB),
    "rotated.png": (save_rotated, RGB),
    "really a png.JPG": (lambda path: Image.fromarray(RGB).save(path, "png"), RGB),
}


@pytest.mark.parametrize("order", ["rgb", "rgba", None])
@pytest.mark.parametrize("name", IMAGES)
def test_images(name, order):
    save, clean = IMAGES[name]
    save(name)
    Image.fromarray(clean).save("clean.png")
    shape, settings = (1, len(order or "g"), 32, 48), Preprocess(channel_order=order)
    actual, expected = (make_reader(path, shape, settings).input_readers[0].load(0)[0] for path in (name, "clean.png"))
    np.testing.assert_allclose(actual.astype(int), expected, atol=2)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.8])
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_an_image_that_is_truncated_is_named(name, fraction):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(name)
    write_file(Path(name).read_bytes()[: int(Path(name).stat().st_size * fraction)], name)
    with pytest.raises(ZooError, match=f"^{name}: "):
        make_reader(name, preprocess=Preprocess(channel_order="rgb")).check_samples()


def test_an_image_over_the_limit_is_refused_from_its_header():
    with pytest.raises(ZooError, match=r"^a.pgm: is over the limit of 2\^30 pixels"):
        make_reader(write_file(b"P5 40000 40000 255 " + bytes(99), "a.pgm"), (1, 1, 8, 8)).check_samples()


@pytest.mark.parametrize("mode", ["P", "L", "I;16", "RGB"])
def test_masks_give_class_numbers(mode):
    Path("masks").mkdir()
    (make_palette_image() if mode == "P" else Image.fromarray(INDICES).convert(mode)).save("masks/a.png")
    assert get_labels([Sample("a.jpg")], labels="masks", task="segmentation") == [INDICES.tolist()]


@pytest.mark.parametrize(("mask", "message"), [(RGB, "is in color"), (INDICES // 2 * 255, "only 0 and 255")])
def test_masks_without_class_numbers_are_refused(mask, message):
    Path("masks").mkdir()
    Image.fromarray(mask).save("masks/a.png")
    with pytest.raises(ZooError, match=message):
        get_labels([Sample("a.jpg")], labels="masks", task="segmentation")


def test_scaled_arrays_are_not_scaled_again():
    np.save("x.npy", RGB[None] / 255)
    with pytest.raises(ZooError, match="for preprocessed tensors, set 'preprocess: null'"):
        make_reader("x.npy", preprocess=Preprocess(channel_order="rgb", raw_scale=1)).check_samples()


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy"])
def test_arrays_run_no_code(name):
    np.save("objects.npy", [Marker()])
    np.savez("objects.npz", x=[Marker()])
    write_file(pickle.dumps(Marker()), "pickle.npy")
    with pytest.raises(ZooError, match=f"^{name}: "):
        make_reader(name).check_samples()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa.onnx;1;1,3,8,9;nchw\r\n\r\nb.onnx;2 1.5\r\n",
        "Model name;Inputs;Shapes\na.onnx ; 1 ; 1, 8, 9, 3  # note\n;;\nb.onnx;2;;;;;;; 1.5",
        '"a.onnx";"1";"1,8,9,3"\n"b.onnx";"2"\t1.5\n',
    ],
)
def test_model_tables(text):
    write_file("tables: [{file: list.txt}]", "config.yaml")
    write_file("a.onnx;1;1,8,9,3\nb.onnx;2 1.5\n")
    clean = load_zoo(["config.yaml"])
    write_file(text)
    zoo = load_zoo(["config.yaml"])
    assert not zoo.errors
    assert [(m.model, m.listed_shapes, m.limits) for m in zoo.models.values()] == [
        (m.model, m.listed_shapes, m.limits) for m in clean.models.values()
    ]


def test_config_values_stay_as_typed():
    text = """\ufeffmodels:\r
  007: {model: m.ONNX, outputs: [1.10, 010, 729], calibration: {data: 2024-01-05, samples: 010, method: MinMax},\r
        preprocess: {mean: "0, 0.5,1e-1", std: 1e-1, resize_dims: 256, channel_order: RGB}}\r\n"""
    model = load_zoo([write_file(text)]).models["007"]
    assert (model.outputs, model.calibration.data, model.calibration.samples) == (
        ("1.10", "010", "729"),
        "2024-01-05",
        10,
    )
    assert (model.preprocess.mean, model.preprocess.std, model.preprocess.resize_dims) == (
        (0, 0.5, 0.1),
        (0.1,),
        (256, 256),
    )


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)),
        "a: &a {b: *a}",
        "a: " + "[" * 500,
    ],
    ids=["doubling", "endless", "deep"],
)
def test_a_config_over_the_limits_is_refused(text):
    with pytest.raises(ZooError, match="over the limit"):
        load_zoo([write_file(text)])
