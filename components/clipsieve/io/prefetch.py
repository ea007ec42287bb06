"""Reads and decodes in threads while the model computes. Pillow and file reads work without the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice, pairwise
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


@contextmanager
def opening_ahead(
    read: Callable[[Item], Iterator[Result]], order: Sequence[Item]
) -> Iterator[Callable[[Item], Iterator[Result]]]:
    """Yields a `read` that also begins the next in `order`, in a thread: a shard's first item costs its download."""
    following = dict(pairwise(order))
    begun: dict[Item, Future[Iterator[Result]]] = {}

    def begin(item: Item) -> Iterator[Result]:
        results = read(item)
        return chain(list(islice(results, 1)), results)

    def read_and_begin_next(item: Item) -> Iterator[Result]:
        results = begun[item].result() if item in begun else begin(item)
        begun.clear()
        if item in following:
            begun[following[item]] = thread.submit(begin, following[item])
        return results

    with ThreadPoolExecutor(1) as thread:
        yield read_and_begin_next
