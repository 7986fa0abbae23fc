"""After a kill or a failed write, the next run gives the results of a clean one, on any number of cores."""

import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pandas as pd
import yaml

from support import ROOT, Zoo, make_normal, parse_onnx_model

CONFIG = {"models": {"a": {"model": "a.onnx", "calibration": {"data": "x.npy", "method": "minmax"}}}}
RESULTS = ["model", "target", "status", "samples", "sqnr_db", "cosine"]
# Each job imports only its own modules, as on a cluster.
SPAWNING_SNAKEFILE = f"""
from zooquant.workflow import snakemake_internals
snakemake_internals.fork_scripts = lambda directory: None
include: {str(ROOT / "Snakefile")!r}
"""


def create_zoo(directory):
    directory.mkdir()
    onnx.save(
        parse_onnx_model("(float[1,3,32,32] x) => (y) { y = Conv(x, w) }", w=make_normal(16, 3, 3, 3)),
        directory / "a.onnx",
    )
    np.save(directory / "x.npy", make_normal(4, 3, 32, 32))
    (directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    return Zoo(directory)


def start_workflow(zoo, **options):
    command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "--cores", "1"]
    return subprocess.Popen(command, cwd=zoo.directory, start_new_session=True, **options)


def test_results_are_unchanged_after_sigkill_and_a_full_disk(tmp_path):
    clean, interrupted = create_zoo(tmp_path / "clean"), create_zoo(tmp_path / "troubled")
    (clean.directory / "Snakefile").write_text(SPAWNING_SNAKEFILE)
    assert clean.run(None, "-s", "Snakefile", "all", cores=4).returncode == 0

    run = start_workflow(interrupted)
    while run.poll() is None and not (interrupted.directory / "results/models/a/model.onnx").exists():
        time.sleep(0.001)
    os.killpg(run.pid, signal.SIGSTOP)
    concurrent_output = interrupted.run().output
    os.killpg(run.pid, signal.SIGKILL)
    assert "cannot be locked" in concurrent_output
    assert run.wait() == -signal.SIGKILL
    assert list((interrupted.directory / ".snakemake/locks").iterdir())

    # Writes fail as on a full disk: the samples fit, but not the float outputs.
    assert (
        start_workflow(interrupted, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000,) * 2)).wait()
        == 1
    )
    assert interrupted.read_accuracy().status.tolist() == ["error"]

    assert interrupted.run(cores=1).returncode == 0
    pd.testing.assert_frame_equal(
        *(zoo.read_accuracy().reset_index()[RESULTS] for zoo in (clean, interrupted)), check_exact=True
    )
    pd.testing.assert_frame_equal(clean.read_layers(), interrupted.read_layers(), check_exact=True)
