"""Logs the progress of long steps in whole lines, so that the output of parallel jobs does not interleave."""

import logging
import time
from collections.abc import Iterable, Iterator

LOG_INTERVAL_SECONDS = 5.0
logger = logging.getLogger(__name__)


def log_progress[T](items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    start = last_log_time = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_log_time >= LOG_INTERVAL_SECONDS and completed_count < total:
            last_log_time = now
            logger.info(
                "%d of %d %s, %.0f s left", completed_count, total, unit, (now - start) * (total / completed_count - 1)
            )
