"""Where tensors live, and in what precision."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.progress import log


def best_device() -> torch.device:
    """A GPU comes with its index, since a new thread would start on the first one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """In memory that a GPU reads by itself. That takes a copy, which is best left to the thread that made `tensor`."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):
        return tensor.pin_memory()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from the CPU while the GPU goes on computing. Neither waits for the other."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        sent = pinned(tensor, device).to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)  # or the next copy could be given its memory too early
    return sent


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def announce_device(stage: str) -> None:
    """Log where `stage` computes. A pod that holds a GPU, and so has CLIPSIEVE_GPUS, must not spend days on its CPU."""
    if torch.cuda.is_available():
        _require_supported_card()
        log.info("%s: on %d x %s", stage, torch.cuda.device_count(), torch.cuda.get_device_name())
    elif int(os.environ.get("CLIPSIEVE_GPUS") or 0) > 0:
        raise UserError(
            f"{stage} asked for a GPU (CLIPSIEVE_GPUS), but torch {torch.__version__} can use none; check that the "
            "NVIDIA driver's version suits this torch (580 or later for CUDA 13), and that LD_LIBRARY_PATH holds the "
            "driver's libraries (/usr/local/nvidia/lib64 on GKE)"
        )
    else:
        log.info("%s: on the CPU, threads: %d", stage, torch.get_num_threads())


def _require_supported_card() -> None:
    """torch counts a card that is too old as available, and then fails at its first kernel."""
    built_for = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, and torch {torch.__version__} "
            f"needs {min(built_for) / 10}; install a torch built for it, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where the hardware has it: emulated, it is slower than fp32. Older GPUs have fp16."""
    if precision == "auto":
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    return torch.bfloat16 if precision == "bf16" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Arithmetic in `dtype` on weights in fp32."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def fast_arithmetic() -> Iterator[None]:
    """Speeds up a CPU, and keeps fp32 whole on a GPU. Settings hold for the process, so the block puts them back."""
    precision, flushed = torch.get_float32_matmul_precision(), bool(torch.tensor(1e-30) * 1e-10 == 0)
    convolves_in_tf32 = torch.backends.cudnn.allow_tf32
    torch.set_flush_denormal(True)  # softmax tails at a logit scale of 100 are denormal, which is slow
    if torch.cuda.is_available():
        # TF32 has the 10 bits of fp16. cuDNN uses it by default, and NVIDIA's images turn it on for products too.
        torch.backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
    elif torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        # MKL leaves AVX-512 unused on AMD. Permitting bf16 hands fp32 products to oneDNN, which is twice as fast and,
        # without AMX, still computes them in fp32. A test holds it to that.
        torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = convolves_in_tf32
        torch.set_flush_denormal(flushed)
