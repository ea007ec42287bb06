"""The processes that share each batch. All hold the same weights, and any number of them gives the same gradient."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from clipsieve.errors import ServiceError
from clipsieve.settings import Settings

RENDEZVOUS = "CLIPSIEVE_RENDEZVOUS"
READY = "CLIPSIEVE_READY"  # a file that a follower makes when it is about to join
POLL_SECONDS = 0.1
PATIENCE = timedelta(minutes=30)  # for a node that is still being scheduled, or a slow checkpoint


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def share(self, count: int) -> slice:
        """This process's part of `count` items. It may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            try:
                for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    work.wait()
            except RuntimeError as error:
                raise ServiceError(f"another training process failed ({str(error)[:200]})") from None

    def join_shares(self, mine: Tensor, count: int) -> Tensor:
        """The rows of all processes in order. A sum needs no padding of uneven shares, as a gather would."""
        if self.size == 1:
            return mine
        whole = mine.new_zeros(count, mine.shape[1])
        whole[self.share(count)] = mine
        self.add_up(whole)
        return whole


@contextmanager
def launched_team() -> Iterator[Team]:
    """The team that torchrun, or `local_team`, started this process in."""
    team = Team(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if READY in os.environ:
        Path(os.environ[READY]).touch()
    with _joined(team, int(os.environ["LOCAL_RANK"]), os.environ.get(RENDEZVOUS, "env://")):
        yield team


@contextmanager
def local_team(size: int, settings: Settings) -> Iterator[Team]:
    """Lead `size` processes on this machine. The others run the stage's command, as they would under torchrun."""
    if size == 1:
        yield Team()
        return
    with tempfile.TemporaryDirectory() as folder:
        rendezvous, params = (Path(folder) / "rendezvous").as_uri(), Path(folder) / "params.json"
        params.write_text(settings.model_dump_json(), encoding="utf-8")
        environment = os.environ | {"WORLD_SIZE": str(size), RENDEZVOUS: rendezvous}
        environment.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // size)))
        ready = [Path(folder) / f"ready-{rank}" for rank in range(1, size)]
        followers = [
            subprocess.Popen(
                [sys.executable, "-m", "clipsieve", "stage", "train", "-p", str(params)],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), READY: str(file)},
                stdout=subprocess.DEVNULL,
            )
            for rank, file in enumerate(ready, 1)
        ]
        try:
            while not all(file.exists() for file in ready):  # nothing interrupts a wait inside torch's rendezvous
                if any(follower.poll() is not None for follower in followers):
                    raise ServiceError("another training process failed to start (see its message above)")
                time.sleep(POLL_SECONDS)
            with _joined(Team(0, size), 0, rendezvous), _watching(followers):
                yield Team(0, size)
        finally:
            for follower in followers:  # they write nothing, so they have nothing to finish
                follower.kill()
                follower.wait()


@contextmanager
def _watching(followers: Sequence[subprocess.Popen]) -> Iterator[None]:
    """End the block if a follower fails. gloo notices that a process is gone, but NCCL goes on waiting for it."""
    finished, failed = threading.Event(), threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            if any(follower.poll() for follower in followers):
                failed.set()
                if dist.get_backend() == "nccl" and dist.group.WORLD:
                    dist.group.WORLD.abort()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
    if failed.is_set():  # an aborted sum returns, with a wrong value
        raise ServiceError("another training process failed (see its message above)")


@contextmanager
def _joined(team: Team, local_rank: int, rendezvous: str) -> Iterator[None]:
    gpu = torch.device("cuda", local_rank) if torch.cuda.is_available() else None
    if gpu:
        torch.cuda.set_device(gpu)
    # Given a device, NCCL connects now. Otherwise it would at the first sum, when a process may be gone already.
    dist.init_process_group("nccl" if gpu else "gloo", rendezvous, PATIENCE, team.size, team.rank, device_id=gpu)
    try:
        yield
    except BaseException:
        # NCCL's orderly end waits for the others, who are waiting for this process's share of a sum.
        (dist.distributed_c10d._abort_process_group if gpu else dist.destroy_process_group)()
        raise
    dist.destroy_process_group()
