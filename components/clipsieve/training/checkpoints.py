"""Saves the state of training now and then, and when the process is told to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from clipsieve.hardware import best_device
from clipsieve.training.process_group import ProcessGroup

CHECKPOINT_FORMAT = 1
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

State = dict[str, Any]


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Puts the earlier handlers back afterwards. Only the main thread gets signals."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def exit_for(stop_signal: int) -> BaseException:
    return KeyboardInterrupt() if stop_signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


class Checkpoints:
    """With no `folder`, nothing is saved and signals are left alone."""

    def __init__(self, folder: Path | None = None, minutes: float = 10, group: ProcessGroup | None = None) -> None:
        self._file = folder / f"checkpoint-v{CHECKPOINT_FORMAT}.pt" if folder else None
        self._seconds, self._group = 60 * minutes, group or ProcessGroup()
        self._last_saved = time.monotonic()
        self._signal = 0
        self._can_stop_now = False

    def read(self) -> State | None:
        return torch.load(self._file, "cpu", weights_only=True) if self._file and self._file.is_file() else None

    @contextmanager
    def guarding(self, state: Callable[[], State]) -> Iterator[None]:
        """In this block, SIGTERM and Ctrl-C save `state` before they end the process."""
        self._state = state
        with handling_stop_signals(self._on_signal) if self._file else nullcontext():
            yield
        if self._signal:
            self._stop()

    @contextmanager
    def weights_unchanged(self) -> Iterator[None]:
        """A lone process stops at once here. Several must finish the step, or some would wait on the rest forever."""
        self._can_stop_now = self._group.world_size == 1
        try:
            yield
        finally:
            self._can_stop_now = False

    def after_step(self, device: torch.device, last: bool) -> None:
        stopping = torch.tensor(float(self._signal > 0), device=device)
        self._group.all_reduce(stopping)
        if stopping:
            self._stop()
        if last or time.monotonic() - self._last_saved >= self._seconds:
            self._save()

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signal = number
        if self._can_stop_now:
            self._can_stop_now = False
            self._stop()

    def _stop(self) -> None:
        self._save()
        if self._group.world_size > 1:  # torchrun kills the rest when one exits, so wait for the save
            self._group.all_reduce(saved := torch.zeros((), device=best_device()))
            saved.item()  # on a GPU the sum is only queued, until it is read
        raise exit_for(self._signal)

    def _save(self) -> None:
        if self._file and self._group.rank == 0:
            draft = self._file.with_suffix(".draft")
            with draft.open("wb") as stream:
                torch.save(self._state(), stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(self._file)
        self._last_saved = time.monotonic()
