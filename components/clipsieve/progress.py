"""Progress on standard error: a bar on a terminal, plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("clipsieve")

SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of units just finished. `total` may be an estimate."""
    started = last_line = time.monotonic()
    done, on_terminal = 0, sys.stderr.isatty() and log.isEnabledFor(logging.INFO)

    def status() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        left = timedelta(seconds=round(max(total - done, 0) / rate)) if done else "?"
        return f"{done:,}/{max(total, done):,} {unit}, {rate:,.1f}/s, {left} left"

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if on_terminal:
            bar.update(task, completed=done, status=status())
        elif time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s", label, status())

    if not on_terminal:
        yield advance
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, status=status())
        yield advance
