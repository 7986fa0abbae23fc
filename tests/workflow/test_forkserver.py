import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from zooquant.workflow.forkserver import ForkServer


@pytest.fixture(scope="module")
def run_source(tmp_path_factory):
    server = ForkServer()

    def run(source, **environment):
        path = tmp_path_factory.mktemp("script") / "script.py"
        path.write_text(f"import os, signal, sys, time\n{source}")
        return server.run_script(str(path), environment, nullcontext)

    return run


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("raise KeyError", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(5)", 1),
    ],
)
def test_exit_code_is_the_scripts(run_source, source, exit_code):
    assert run_source(source) == exit_code


def test_the_server_has_one_thread_and_has_imported_the_library(run_source):
    assert run_source("sys.exit(len(os.listdir(f'/proc/{os.getppid()}/task')))") == 1
    assert run_source("assert {'zooquant.quantization.pipeline', 'numba.np.arraymath'} <= sys.modules.keys()") == 0


def test_scripts_share_no_state(run_source):
    assert run_source("sys.marker = 1; sys.exit(int(os.environ['CODE']))", CODE="7") == 7
    assert run_source("assert not hasattr(sys, 'marker') and 'CODE' not in os.environ") == 0


def test_scripts_run_concurrently(run_source, tmp_path):
    pipe = str(tmp_path / "pipe")
    assert run_source(f"os.mkfifo({pipe!r})") == 0
    sources = [f"signal.alarm(20); open({pipe!r}, {mode!r}); sys.exit({code})" for mode, code in (("r", 4), ("w", 5))]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_source, sources)) == [4, 5]


def test_a_killed_server_is_replaced(run_source):
    assert run_source("os.kill(os.getppid(), signal.SIGKILL)") == -signal.SIGKILL
    assert run_source("pass") == 0
