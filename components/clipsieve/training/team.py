"""The processes that share each batch. All hold the same weights, and any number of them gives the same gradient."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from clipsieve.errors import ServiceError
from clipsieve.pipeline.config import Settings

RENDEZVOUS = "CLIPSIEVE_RENDEZVOUS"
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
        followers = [
            subprocess.Popen(
                [sys.executable, "-m", "clipsieve", "stage", "train", "-p", str(params)],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.DEVNULL,
            )
            for rank in range(1, size)
        ]
        try:
            with _joined(Team(0, size), 0, rendezvous):
                yield Team(0, size)
        finally:
            for follower in followers:  # they write nothing, so they have nothing to finish
                follower.kill()
                follower.wait()


@contextmanager
def _joined(team: Team, local_rank: int, rendezvous: str) -> Iterator[None]:
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, rendezvous, PATIENCE, team.size, team.rank)
    try:
        yield
    finally:
        dist.destroy_process_group()
