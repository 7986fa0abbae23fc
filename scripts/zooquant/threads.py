"""Spreads independent calls over a job's threads. Results keep their order, so they do not depend on the count."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

thread_count = ContextVar("thread_count", default=1)
"""A worker thread has the default, so a nested map is serial."""


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. It computes at most one result per thread ahead of the caller."""
    if (count := thread_count.get()) == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(count, initializer=thread_count.set, initargs=(1,)) as pool:
        yield from pool.map(function, items, buffersize=count)


def starmap_in_threads[Result](function: Callable[..., Result], items: Iterable[Iterable[Any]]) -> Iterator[Result]:
    return map_in_threads(lambda arguments: function(*arguments), items)
