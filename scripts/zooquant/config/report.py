"""Settings of the reports, which cover the whole zoo."""

from pydantic import PositiveInt

from zooquant.config.fields import Names, UserPath
from zooquant.settings import Settings


class ReportConfig(Settings):
    terminal_rows: PositiveInt = 40
    """The maximum number of rows in the terminal summary. Rows that did not pass come first."""
    sample_images: bool = False
    """Whether the dashboard holds thumbnails of each row's worst samples. Anyone who gets the page then sees them."""
    label: str | None = None
    """A name for this run in `history/`, which `baseline` can refer to."""
    baseline: UserPath | None = None
    """A run's label or id, a Parquet file, or a history directory. By default each row's last accepted result."""
    accept: Names = ()
    """The models that the rule `accept` applies to. By default every row that regressed or improved."""
