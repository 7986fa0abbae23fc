"""What each finished job wrote, depended on and cost. Only the job's own process can tell."""

import json
import os
import re
import resource
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from zooquant.workflow.state import STATE_DIRECTORY, hash_file, hash_strings

EDITABLE_SUFFIXES = ("", ".cfg", ".mlir", ".txt")  # files for vendor tools, which users may shorten on purpose
PROCESS_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class JobRecord:
    min_sizes: dict[str, int]
    """By output file, the size below which it is truncated."""
    digests: dict[str, str]
    """By path: JSON outputs, and dependencies that are known only at run time."""
    cpu_seconds: float
    peak_mb: float

    def is_current(self) -> bool:
        try:
            is_complete = all(os.path.getsize(path) >= size for path, size in self.min_sizes.items())
        except OSError:
            return False
        return is_complete and all(hash_file(path) == digest for path, digest in self.digests.items())


def get_record_path(log: str) -> Path:
    """A job is identified by the path of its log."""
    return STATE_DIRECTORY / "jobs" / f"{hash_strings([log])}.json"


def read_record(log: str) -> JobRecord | None:
    try:
        return JobRecord(**json.loads(get_record_path(log).read_bytes()))
    except OSError, ValueError, TypeError:
        return None


def write_record(log: str, outputs: Iterable[str], dependencies: Iterable[str] = ()) -> None:
    files = [file for output in outputs for file in _list_output_files(Path(output))]
    sizes = {str(file): file.stat().st_size for file in files}
    sizes |= {str(file): min(sizes[str(file)], 1) for file in files if file.suffix in EDITABLE_SUFFIXES}
    hashed = [*(str(file) for file in files if file.suffix == ".json"), *dependencies]
    record = JobRecord(sizes, {path: hash_file(path) for path in hashed}, sum(os.times()[:4]), measure_peak_mb())
    path = get_record_path(log)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(record)), encoding="utf-8")


def measure_peak_mb() -> float:
    """The peak resident memory of this process or its largest child, in MiB."""
    own, children = (resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    if sys.platform == "darwin":
        return max(own, children) / 2**20
    # On Linux, `ru_maxrss` starts from the peak of the parent, which is Snakemake.
    return max(int(re.findall(rb"VmHWM:\s*(\d+)", PROCESS_STATUS.read_bytes())[0]), children) / 2**10


def _list_output_files(output: Path) -> Iterator[Path]:
    """Includes the external data of an ONNX file, which only large models have and so no rule declares."""
    return filter(Path.is_file, [output, Path(f"{output}.data"), *output.rglob("*")])


def list_user_files(module_names: Iterable[str]) -> Iterator[str]:
    """The files of the modules that plugins imported, however they extended `sys.path`, but no installed packages."""
    library, zoo_directory = f"{Path(__file__).parents[1]}{os.sep}", os.getcwd() + os.sep
    excluded = (library, os.path.dirname(os.__file__) + os.sep, zoo_directory + ".snakemake")
    modules = [sys.modules[name] for name in module_names if name != "__mp_main__"]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    for path in (os.path.abspath(file) for file in files if isinstance(file, str)):
        if not path.startswith(excluded) and not re.search("(site|dist)-packages", path):
            yield path.removeprefix(zoo_directory)  # relative, so that the zoo can move
