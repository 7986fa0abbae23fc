"""Makes the last run's results the baseline."""

from collections.abc import Sequence
from pathlib import Path

from zooquant.errors import ZooError, format_suggestion
from zooquant.report import history
from zooquant.report.formatting import replace_unprintable
from zooquant.workflow.reporting import HISTORY

ACCURACY_PATH = Path("results/accuracy.parquet")


def accept_results(models: Sequence[str] = ()) -> str:
    """Accepts `models`, or else every row that regressed or improved. Returns the message for the user.

    Smaller changes are accepted only for named models, so that they cannot accumulate unnoticed.
    """
    if not ACCURACY_PATH.exists():
        raise ZooError(f"{ACCURACY_PATH} is missing: run the workflow before accepting its results")
    run = history.HistoryRecord(ACCURACY_PATH)
    if run.metadata["run"] is None:
        raise ZooError("the last run could not read its baseline or history, so it has no result to accept")
    results = [run.read_result(key) for key in run.summaries]
    for name in models:
        statuses = {result["status"] for result in results if name in (result["model"], result["sweep"])}
        if not statuses:
            raise ZooError(
                f"the last run has no model '{name}'{format_suggestion(name, (model for model, _ in run.summaries))}"
            )
        if statuses == {"error"}:
            raise ZooError(f"the model '{name}' did not run, so it has no result to accept")
    named = [result for result in results if result["model"] in models or result["sweep"] in models]
    changed = [result for result in results if result["change"] in ("regressed", "improved")]
    selected = [result for result in (named if models else changed) if result["status"] != "error"]
    if not selected:
        return "nothing to accept: no row regressed or improved"
    event = {"event": "accept", "time": history.get_next_timestamp(history.read_history(HISTORY))}
    history.write_record([result | event for result in selected], HISTORY)
    return "\n".join(
        replace_unprintable(f"accepted {result['model']} on {result['target']}")
        + ("" if result["within_limits"] else "; it still misses a limit")
        for result in selected
    )
