"""results/dashboard.html: one page that holds its data, its scripts and plotly.js."""

from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from string import Template

from zooquant.report.dashboard.blobs import BlobStore, serialize_json
from zooquant.report.dashboard.data import build_page_data
from zooquant.report.history import HistoryRecord
from zooquant.workflow.rows import Row

ASSET_DIRECTORY = Path(__file__).parent
SCRIPTS = (
    *("data", "format", "elements", "table", "charts", "trends", "explanation"),
    *("overview", "layer_charts", "layers", "deployment", "model", "targets", "sweep"),
    *("differences", "compare", "main"),
)


def write_dashboard(results: Path, records: Sequence[HistoryRecord], image_rows: Sequence[Row]) -> None:
    """Reads the Parquet files in the directory `results`, and the worst samples of `image_rows`."""
    blobs = BlobStore()
    overview = build_page_data(results, records, image_rows, blobs)
    plotly_path = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    page = Template(_read_text(ASSET_DIRECTORY / "page.html")).substitute(
        style=_read_text(ASSET_DIRECTORY / "style.css"),
        scripts="\n".join(_read_text(ASSET_DIRECTORY / f"{name}.js") for name in SCRIPTS),
        plotly=_read_text(plotly_path),
        overview=serialize_json(overview).decode().replace("<", "\\u003c"),  # so no name can end the script element
        blobs="\n".join(blobs.lines),
    )
    (results / "dashboard.html").write_text(page, encoding="utf-8")


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8")
