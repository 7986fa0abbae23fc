"""Measures the conversion time of each published Caffe and Paddle model, including its verification."""

import argparse
import time
from pathlib import Path

import numpy as np
from common import pin_to_one_core
from tabulate import tabulate

from zooquant import frontends
from zooquant.config.source import ModelSource


def time_conversion(reference: Path) -> tuple[str, float]:
    directory = reference.parent
    with np.load(reference) as arrays:
        feeds = {key.removeprefix("in:"): arrays[key] for key in arrays if key.startswith("in:")}
    model, weights = next(directory.glob("*.prototxt"), directory), next(map(str, directory.glob("*.caffemodel")), None)
    source = ModelSource(model=str(model), weights=weights, shapes={key: array.shape for key, array in feeds.items()})
    start = time.perf_counter()
    frontends.convert_model(source, feeds)
    return f"{source.format}/{directory.name}", time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a directory with caffe/ and paddle/, and one model per subdirectory")
    zoo = parser.parse_args().zoo
    pin_to_one_core()
    rows = [
        time_conversion(file) for format in ("caffe", "paddle") for file in sorted(zoo.glob(f"{format}/*/*.ref.npz"))
    ]
    print(tabulate(rows, ["model", "conversion s"], "github", floatfmt=".2f"))
