"""The processes that share each batch. All hold the same weights, and any number of them gives the same gradient."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from clipsieve.errors import ServiceError, UserError

TIMEOUT = timedelta(minutes=30)  # for a node that is still being scheduled, or a slow checkpoint


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. It may be empty."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.world_size > 1:
            try:
                for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    work.wait()
            except RuntimeError as error:
                raise ServiceError(f"another training process failed ({str(error)[:200]})") from None

    def all_gather(self, share: Tensor, count: int) -> Tensor:
        """The rows of all ranks in order. It is done as a sum, which needs no padding of uneven shares."""
        if self.world_size == 1:
            return share
        whole = share.new_zeros(count, share.shape[1])
        whole[self.share(count)] = share
        self.all_reduce(whole)
        return whole


def local_world_size(processes: int | None) -> int:
    gpus = torch.cuda.device_count()
    if gpus and (processes or 1) > gpus:
        raise UserError(f"train.processes is {processes}, but there are {gpus} GPUs; lower it, or unset it")
    return processes or max(1, gpus)


@contextmanager
def join_process_group(rendezvous: str = "env://") -> Iterator[ProcessGroup]:
    """The group that torchrun's environment variables describe."""
    group = ProcessGroup(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else None
    if gpu:
        torch.cuda.set_device(gpu)
    # Given a device, NCCL connects now. Otherwise it would at the first sum, when a process may be gone already.
    dist.init_process_group("nccl" if gpu else "gloo", rendezvous, TIMEOUT, group.world_size, group.rank, device_id=gpu)
    try:
        yield group
    except BaseException:
        # NCCL's orderly end waits for the others, who are waiting for this process's share of a sum.
        (dist.distributed_c10d._abort_process_group if gpu else dist.destroy_process_group)()
        raise
    dist.destroy_process_group()
