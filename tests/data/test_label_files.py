"""Headers decide what a column holds; an ambiguous file is refused with its cause."""

from pathlib import Path

import numpy as np
import pytest

from zooquant import sizes
from zooquant.config.dataset import Dataset
from zooquant.config.evaluation import Scoring
from zooquant.config.zoo import load_zoo
from zooquant.data.labels import check_class_output, read_labels
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Sample
from zooquant.data.signature import Input, Signature
from zooquant.errors import ZooError
from zooquant.evaluation.expected import read_expected

DETECTION = {"detection": {"head": "boxes"}}
BOX = [0.25, 0.125, 0.75, 0.375, 1, 0]


@pytest.fixture(autouse=True)
def create_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in "abcd":
        np.save(f"data/{name}.npy", np.zeros(2, "f"))


def write_file(text, name="table.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def list_samples(data, **keys):
    signature = Signature(inputs=[Input(name="x", dtype="float32", shape=(1, 2))], outputs=())
    return DatasetReader(Dataset(data=data, **keys), None, signature).samples


def get_labels(samples, **scoring):
    labels = read_labels(Scoring(**scoring), samples)
    return labels and [labels(sample).tolist() for sample in samples]


@pytest.mark.parametrize(
    "template",
    [
        "id,filename,label\n0,{a},3\n1,{b},10\n",
        "path,label,name\n{a},3,cat\n{b},10,dog\n",
        "path,fold,label\n{a},0,3\n{b},1,10\n",
        "path,label,class_id\n{a},cat,3\n{b},dog,10\n",
        "label path\n3 {a}\n10 {b}\n",
        "path fold label\n{a} 0 3\n{b} 1 10\n",
        "\tlabel\tpath\n0\t3\t{a}\n1\t10\t{b}\n",
        "# label,path\n3.000000000000000000e+00,{a}\n1.000000000000000000e+01,{b}\n",
        "# images, sorted\n{a},3\n{b},10\n",
        "Validation set 2024\n{a} 3\n{b} 10\n",
        "2024 validation images\n{a} 3\n{b} 10\n",
        "ILSVRC,2012\nExported 01/02/2024 10:15\n\nlabel,path\n3,{a}\n10,{b}\n",
        "Datei;Klasse\n{a};3\n{b};10\n",
    ],
)
def test_a_list_gives_the_same_labels_as_data_and_as_label_file(template):
    path = write_file(template.format(a="data/a.npy", b="data/b.npy"))
    samples = list_samples(path)
    assert [sample.file for sample in samples] == ["data/a.npy", "data/b.npy"]
    assert get_labels(samples) == get_labels(samples, labels=path) == [3, 10]


@pytest.mark.parametrize("text", ["a 2012\nb 5\n", "Labels 2024\na 2012\nb 5\n", "id,label\nb,5\na,2012\n"])
def test_names_without_an_extension_may_have_a_class_that_looks_like_a_year(text):
    assert get_labels([Sample("a.png"), Sample("b.png")], labels=write_file(text)) == [2012, 5]


@pytest.mark.parametrize("header", ["path,fold", "path fold", "# path,fold"])
def test_a_fold_is_not_a_class(header):
    separator = "," if "," in header else " "
    path = write_file(f"{header}\ndata/a.npy{separator}1\n")
    assert get_labels(list_samples(path)) is None
    with pytest.raises(ZooError, match="line 1: no column of path, fold is named 'label'"):
        get_labels(list_samples(path), labels=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "line 1: a header without rows"),
        ("path,digit\ndata/a.npy,1\n", "line 1: cannot tell whether 'digit' is the class"),
        ("path,label,target\ndata/a.npy,1,2\n", "line 1: 'label' and 'target' could each be the class"),
        ("path,label\ndata/a.npy,1,2\n", "line 2: has 3 columns"),
        ("path,label\ndata/a.npy,1\ndata/b.npy\n", "line 3: the class '' is not"),
        ('path,label\ndata/a.npy,"1,000"\n', "line 2: the class '1,000' is not"),
    ],
)
def test_an_ambiguous_list_is_refused(text, message):
    with pytest.raises(ZooError, match=message):
        get_labels(list_samples(write_file(text)))


def test_positional_labels_cover_the_whole_data_set():
    np.savetxt("savetxt.txt", [5, 6, 7, 8], header="label")
    np.save("labels.npy", [5, 6, 7, 8])
    titled, indexed = write_file("Labels 2024\n5\n6\n7\n8\n", "titled.txt"), write_file(",label\n0,5\n1,6\n2,7\n3,8\n")
    commented = write_file("label,remarks\n5,blurred\n6,\n7,\n8,\n", "commented.csv")
    samples = list_samples("data", samples=2)
    for path in ("savetxt.txt", "labels.npy", titled, indexed, commented):
        assert get_labels(samples, labels=path) == [5, 7]
    with pytest.raises(ZooError, match="has 2 labels"):
        get_labels(samples, labels=write_file("5\n6\n"))
    with pytest.raises(ZooError, match="is named 'path'"):
        get_labels(samples, labels=write_file("index,label\n3,5\n1,6\n2,7\n0,8\n"))


@pytest.mark.parametrize(
    "text",
    [
        "image,class,w,h,x,y\na.png,1,0.5,0.25,0.5,0.25\n",
        "image,class,x,y,w,h\na.png,1,0.5,0.25,0.5,0.25\nb.png,,,,,\n",
        "image class w h x y\na.png 1 0.5 0.25 0.5 0.25\n",
        "Boxes 2024\nid,filename,width,height,label,cx,cy,w,h\n7,a.png,640,480,1,0.5,0.25,0.5,0.25\n",
    ],
)
def test_box_columns_follow_the_header(text):
    assert get_labels([Sample("a.png")], labels=write_file(text), **DETECTION) == [[BOX]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,class,a,b,c,d\na.png,1,0.5,0.25,0.5,0.25\n", "the header lacks cx, cy, w, h"),
        ("image,fold,x,y,w,h\na.png,1,0.5,0.25,0.5,0.25\n", "the header lacks class"),
        ("image,class,x,y,w,h\na.png,1,0.1,0.1,0.8,0.8\n", "top left corner"),
    ],
)
def test_an_ambiguous_box_table_is_refused(text, message):
    with pytest.raises(ZooError, match=message):
        get_labels([Sample("a.png")], labels=write_file(text), **DETECTION)


@pytest.mark.parametrize(
    "row",
    [
        "1 0.25 0.125 0.75 0.2 0.5 0.375",
        "1 0.25 0.125 0.75 0.125 0.75 0.375 0.5 0.3 0.25 0.375",
        "1 0.5 0.25 0.5 0.25 0.3 0.2 2",
        "1 0.5 0.25 0.5 0.25 0.3 0.2 2 0 0 0",
        "1 0.5 0.25 0.5 0.25 0.3 0.15 0.7 0.35 0.7 0.15 0.3 0.35",
    ],
    ids=["triangle", "pentagon", "one keypoint", "two keypoints", "keypoints without visibility"],
)
def test_yolo_polygons_and_poses_become_boxes(row):
    write_file(row, "labels/a.txt")
    np.testing.assert_allclose(get_labels([Sample("a.png")], labels="labels", **DETECTION), [[BOX]])


def test_yolo_rows_that_fit_both_polygons_and_poses_are_refused():
    write_file("1 0.4 0.4 0.6 0.4 0.5 0.55", "labels/a.txt")
    with pytest.raises(ZooError, match="line 1: rows of 7 values fit both"):
        get_labels([Sample("a.png")], labels="labels", **DETECTION)


def test_classification_refuses_several_score_vectors_per_sample():
    for shape in ([1, 1, 10], [1, 10, 1, 1]):
        check_class_output(Scoring(), {"y": shape}, [1])
    check_class_output(Scoring(), {"y": [4, 1, 10]}, [4])
    with pytest.raises(ZooError, match=r"the output 'y' has shape \[1, 4, 10\]"):
        check_class_output(Scoring(), {"y": [1, 4, 10]}, [1])


@pytest.mark.parametrize("header", ["shapes;inputs;name", "name;shapes;inputs", "name,inputs,shapes"])
def test_a_model_table_with_other_columns_is_refused(header):
    write_file(f"{header}\na.onnx;1\n")
    with pytest.raises(ZooError, match="line 1: expected the columns name;inputs;shapes"):
        load_zoo([write_file("tables: [{file: table.csv}]", "config.yaml")])


def test_model_tables_and_expected_outputs_have_size_limits():
    write_file("".join(f"{index}.onnx\n" for index in range(sizes.MAX_MODEL_TABLE_LINES + 1)))
    with pytest.raises(ZooError, match="lines, over the limit"):
        load_zoo([write_file("tables: [{file: table.csv}]", "config.yaml")])
    with open("sparse.out", "wb") as file:
        file.truncate(sizes.MAX_TEXT_BYTES + 1)
    with pytest.raises(ZooError, match="bytes, over the limit"):
        read_expected("sparse.out")
