"""Reduces Snakemake's terminal output to progress, warnings and errors. Its log file keeps the other lines."""

import logging
import math
import re

PROGRESS_INTERVAL_SECONDS = 2.0
HIDDEN_EVENTS = {"job_info", "job_started", "job_finished", "job_error", "resources_info", "run_info"}
HIDDEN_MESSAGES = re.compile(
    r"Select jobs to execute|Execute \d+ jobs|Using shell|Conda environments: ignored|Rules claiming more threads"
    r"|Touching output file|Removing output files of failed job|Assuming unrestricted|Complete log"
    r"|(WorkflowError:\s+)?At least one job did not complete|Exiting because a job execution failed"
    # A script that exits with status 1 has printed its own cause. A signal is still reported.
    r"|RuleException:\s+CalledProcessError .*returned non-zero exit status 1\.(\n|$)",
    re.DOTALL,
)


class ConsoleFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._last_progress_time = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        fields = vars(record)
        event = str(fields.get("event"))
        if event != "progress":
            return event not in HIDDEN_EVENTS and not HIDDEN_MESSAGES.match(str(record.msg))
        is_due = record.created - self._last_progress_time >= PROGRESS_INTERVAL_SECONDS
        if is_due:
            self._last_progress_time = record.created
        return is_due or fields["done"] == fields["total"]
