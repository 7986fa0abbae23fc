"""The report's dependencies, other than the models' results."""

from pathlib import Path

from zooquant.config.report import ReportConfig
from zooquant.workflow.fingerprints import hash_code
from zooquant.workflow.state import hash_files

HISTORY = Path("history")


def create_history_directory(wildcards: object) -> str:
    """An input, never an output, so that Snakemake deletes nothing in it.

    Its mtime reveals an added or removed file, such as an acceptance, and is older than a report that added one.
    It is created here, since an input that appears later would cause one more run.
    """
    HISTORY.mkdir(exist_ok=True)
    return str(HISTORY)


def list_history_files() -> list[str]:
    """Known only once the report has added its own file. A repair in place leaves the directory's mtime unchanged."""
    return sorted(map(str, HISTORY.glob("*.parquet")))


def hash_report_dependencies(settings: ReportConfig) -> tuple[str, str]:
    baseline = [Path(settings.baseline), *Path(settings.baseline).glob("*.parquet")] if settings.baseline else []
    external = [path for path in baseline if not path.resolve().is_relative_to(HISTORY.resolve())]
    return hash_code("report"), hash_files(map(str, sorted(external)))
