"""Compares the DPICO calibration text writer with a loop that writes `str(value)` for each value."""

import tempfile

import common
import numpy as np
from tabulate import tabulate

from zooquant.backends.dpico.export import format_values
from zooquant.data.signature import Array


def measure_writers(name: str, values: Array) -> list[object]:
    with tempfile.TemporaryFile("w+") as loop_file, tempfile.TemporaryFile() as vectorized_file:

        def write_in_loop() -> None:
            for value in values:
                loop_file.write(str(value) + " ")

        loop_seconds, vectorized_seconds = common.measure_median_seconds(
            write_in_loop, lambda: vectorized_file.write(format_values(values))
        )
        loop_file.seek(0), vectorized_file.seek(0)
        assert loop_file.read().encode() == vectorized_file.read()
    return [name, 1000 * loop_seconds, 1000 * vectorized_seconds, loop_seconds / vectorized_seconds]


if __name__ == "__main__":
    common.pin_to_one_core()
    rng, size = np.random.default_rng(0), 3 * 224 * 224
    pixels = rng.integers(0, 256, size, np.uint8)
    cases = {
        "random floats": rng.normal(size=size).astype("f"),
        "pixels / 255": pixels / np.float32(255),
        "uint8": pixels,
    }
    print(
        tabulate(
            [measure_writers(*case) for case in cases.items()],
            ["values", "loop ms", "ms", "speed-up"],
            "github",
            floatfmt=".1f",
        )
    )
