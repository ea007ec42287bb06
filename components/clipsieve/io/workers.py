"""Forked processes, for work that would hold the GIL while the main thread needs it to keep a GPU going."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from queue import SimpleQueue
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from clipsieve.errors import ServiceError

Subject = TypeVar("Subject")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_inherited: tuple[Any, list[IO[bytes]]]  # in a worker: the subject and the trays


class Workers(Generic[Subject]):
    """Each process has a copy of `subject`. They end when this object does.

    Arguments and results cross in trays, which are files in memory. A pipe would take the GIL again for every 64 kB,
    and torch's shared tensors need more /dev/shm than a container has.
    """

    def __init__(self, subject: Subject, count: int) -> None:
        self._trays: list[IO[bytes]] = [os.fdopen(os.memfd_create("tray"), "r+b", 0) for _ in range(2 * count)]
        self._free: SimpleQueue[int] = SimpleQueue()
        for place in range(len(self._trays)):
            self._free.put(place)
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (subject, self._trays))
        self._pool.submit(int).result()  # forks now, before the caller starts threads whose locks would be copied

    def call(
        self, method: Callable[Concatenate[Subject, Arguments], Result], *args: Arguments.args, **kw: Arguments.kwargs
    ) -> Result:
        """`method` of the subject, in one of the processes. Threads may call this at the same time."""
        place = self._free.get()
        try:
            _put(self._trays[place], (method, args, kw))
            self._pool.submit(_work, place).result()
            result: Result = _take(self._trays[place])
            return result
        except BrokenExecutor:
            raise ServiceError("a process that decodes images was killed; the likely cause is lack of memory") from None
        finally:
            self._free.put(place)


def _start(subject: object, trays: list[IO[bytes]]) -> None:
    global _inherited
    _inherited = subject, trays
    gc.freeze()  # to collect one of the parent's CUDA tensors would end this process
    os.setpgrp()  # a signal to the parent's group must let it finish its step, and write a checkpoint
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _work(place: int) -> None:
    subject, trays = _inherited
    method, args, kwargs = _take(trays[place])
    _put(trays[place], method(subject, *args, **kwargs))


def _put(tray: IO[bytes], value: object) -> None:
    tray.seek(0)
    pickle.dump(value, tray, protocol=5)


def _take(tray: IO[bytes]) -> Any:
    tray.seek(0)
    return pickle.load(tray)
