"""Reads and decodes in threads while the model computes. Pillow and file reads work without the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_CORES = 16  # one process can hand out work to no more


def cores() -> int:
    return min(MOST_CORES, os.cpu_count() or 1)


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """`map`, in order, at most `ahead` items in front of the consumer."""
    with ThreadPoolExecutor(max(1, min(ahead, cores()))) as threads:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
