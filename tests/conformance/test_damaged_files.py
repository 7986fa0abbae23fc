"""Damaged copies of the demo's files end in a result or in a one-line error."""

import os
import shutil
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, create_simulator
from zooquant import frontends
from zooquant.config.model import ModelConfig, extract_settings
from zooquant.config.source import ModelSource
from zooquant.config.zoo import load_zoo
from zooquant.errors import ZooError
from zooquant.ir.annotations import extract_table, is_quantized
from zooquant.ir.runner import FloatRunner
from zooquant.lowering import assemble_model
from zooquant.simulator.executor import Simulator

COPY_COUNT = 300 if os.environ.get("ZOOQUANT_THOROUGH") else 15
with chdir(ROOT):
    # Python files are the user's own code, which may do anything.
    SOURCES = {
        file: extract_settings(ModelSource, model)
        for model in load_zoo(["config.yaml"]).models.values()
        for file in model.list_files()
        if os.path.isfile(file) and not file.endswith(".py")
    }


def corrupt_bytes(content, seed):
    """Prefers offsets among small byte values, which are structure and text: corrupt weights still parse."""
    rng, data = np.random.default_rng(seed), np.frombuffer(content, np.uint8).copy()
    weights = np.convolve(data < 128, np.ones(min(12, len(data))), "same") ** 16 + 1e-9
    offset, other = rng.choice(len(data), 2, p=weights / weights.sum())
    match rng.integers(10):
        case 0:
            return content[:offset]
        case 1:
            return content[:offset] + content[offset + rng.integers(1, 20) :]
        case 2:
            data[offset] = data[other]
        case 3 | 4:
            data[offset] = rng.choice([0, 1, 127, 255])
        case _:
            data[offset] ^= 1 << rng.integers(4)
    return data.tobytes()


def run_model(source):
    chips = ModelConfig(
        **dict(source), calibration={"data": "samples"}
    ).resolve_targets()  # the Snakefile reads the file's header too
    imported = frontends.read_model(source)
    signature = frontends.get_signature(imported, source)
    feeds = {x.name: np.ones(x.shape, x.dtype) for x in (*signature.inputs, *signature.state)}
    imported = frontends.convert_model(source, feeds)
    FloatRunner(imported.graph)(feeds)
    if is_quantized(imported.graph):
        Simulator(assemble_model(imported.graph, extract_table(imported.graph), next(iter(chips.values()))))(feeds)
    elif feeds:
        create_simulator(imported.graph, "tflite", [feeds])(feeds)


@pytest.mark.parametrize("file", SOURCES)
def test_a_damaged_model(file, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data", "imagenet"))
    monkeypatch.chdir(tmp_path)
    content, messages = Path(file).read_bytes(), []
    run_model(SOURCES[file])
    for seed in range(COPY_COUNT):
        Path(file).write_bytes(corrupt_bytes(content, seed))
        try:
            run_model(SOURCES[file])
        except ZooError as error:
            messages.append(str(error))
    assert messages
    assert not any("\n" in message for message in messages)


@pytest.mark.parametrize("file", ["config.yaml", "examples/demo/models.cfg"])
def test_a_damaged_config_or_table(file, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.png", "imagenet"))
    shutil.copy(ROOT / "config.yaml", tmp_path)
    monkeypatch.chdir(tmp_path)
    content, loaded = Path(file).read_bytes(), 0
    for seed in range(COPY_COUNT * 4):
        Path(file).write_bytes(corrupt_bytes(content, seed))
        with suppress(ZooError):
            for model in load_zoo(["config.yaml"]).models.values():
                assert all(
                    [
                        model.resolve_targets(),
                        model.list_files(),
                        *(data.files() for data in model.get_datasets().values()),
                    ]
                )
            loaded += 1
    assert 0 < loaded < COPY_COUNT * 4
