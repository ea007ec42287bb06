"""A CUDA device for machines without one: CPU tensors that say they are on it, and refuse what CUDA tensors refuse.

    with pretend_gpu() as card:
        ...

That finds mixed devices, `.numpy()` of a GPU's tensor, and CPU generators, and it takes the code's branches for a GPU.
It sees nothing of kernels, streams, memory, NCCL or compilation.
"""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cuda", 0)
CARDS = {"H100": (9, 0), "T4": (7, 5), "V100": (7, 0)}
ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as", "_parse_to"}
CONVOLUTIONS = {"conv1d", "conv2d"}


def is_on_card(tensor):
    """The mark is on the storage, which views share."""
    return getattr(tensor.untyped_storage(), "on_card", False)


def _marked(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_card = True
    return result


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _device_type(value):
    return str(value).partition(":")[0] if isinstance(value, str | torch.device) else None


@dataclass
class Card:
    operations: int = 0
    product_types: set = field(default_factory=set)  # of linear layers and convolutions, with "tf32" where allowed


class _Stream(torch.Stream):
    def wait_stream(self, other):
        """All work is done at once."""


class _OnCard(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args[0])
        if name in ACROSS_DEVICES or name == "backward" or func is torch.device:
            return func(*args, **kwargs)
        if name == "cuda":
            return _moved(Tensor.to, (args[0], DEVICE), {})
        if name in ("to", "cpu", "type_as"):
            return _moved(func, args, kwargs)
        if name in ("pin_memory", "record_stream"):
            assert is_on_card(args[0]) == (name == "record_stream"), f"{name} of a tensor on the wrong device"
            return args[0]

        kwargs.pop("pin_memory", None)
        is_indexing = name in ("__getitem__", "__setitem__")
        on_card = _indexes_on_card(*args) if is_indexing else _all_on_card(name, args, kwargs)
        if kwargs.get("device") is not None and (on_card := _device_type(kwargs["device"]) == "cuda"):
            kwargs = kwargs | {"device": "cpu"}
            if name in ("as_tensor", "asarray"):  # which would share the memory of their input
                return _marked(func(*args, **kwargs).clone())
        if not on_card:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError("a CPU generator for a CUDA tensor")
        result = _marked(func(*args, **kwargs))
        self._card.operations += 1
        if name == "linear" or name in CONVOLUTIONS:
            backend = torch.backends.cudnn if name in CONVOLUTIONS else torch.backends.cuda.matmul
            self._card.product_types.add(
                "tf32" if result.dtype == torch.float32 and backend.allow_tf32 else result.dtype
            )
        return result


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if not is_on_card(tensor):
        return getter(tensor)
    answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
    return answers[name] if name in answers else _marked(getter(tensor))


def _moved(func, args, kwargs):
    to_card = is_on_card(args[0]) and func.__name__ != "cpu"
    for target in (*args[1:], *kwargs.values()):
        if isinstance(target, Tensor) or _device_type(target):
            to_card = is_on_card(target) if isinstance(target, Tensor) else _device_type(target) == "cuda"
    args, kwargs = tree_map(lambda value: "cpu" if _device_type(value) == "cuda" else value, (args, kwargs))
    result = func(*args, **kwargs)
    if to_card != is_on_card(result):
        result = result.clone()
        result.untyped_storage().on_card = to_card
    return result


def _indexes_on_card(tensor, index, value=None):
    indices = [it for it in _tensors(index) if it.ndim]
    if not is_on_card(tensor) and any(map(is_on_card, indices)):
        raise RuntimeError("CUDA indices into a CPU tensor")
    if indices and isinstance(value, Tensor) and value.ndim and is_on_card(value) != is_on_card(tensor):
        raise RuntimeError("index_put across devices")
    return is_on_card(tensor)


def _all_on_card(name, args, kwargs):
    tensors = _tensors((args, kwargs))
    if not any(map(is_on_card, tensors)):
        return False
    if any(tensor.ndim and tensor.numel() and not is_on_card(tensor) for tensor in tensors):
        raise RuntimeError(f"{name}: CUDA and CPU tensors are mixed")
    return True


@contextmanager
def pretend_gpu(name="H100"):
    card, start_autocast, run_thread = Card(), torch.autocast.__init__, threading.Thread.run
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": CARDS[name],
        "get_arch_list": ["sm_75", "sm_90", "compute_120"],
        "is_bf16_supported": CARDS[name] >= (8, 0),
        "is_current_stream_capturing": False,
        "current_stream": _Stream("cpu"),
        "stream": nullcontext(),
    }

    def run_on_card(thread):  # a mode holds for one thread
        with _OnCard(card):
            run_thread(thread)

    def autocast_on_cpu(context, device_type, *args, **kwargs):
        start_autocast(context, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, _OnCard(card):
        for function, answer in answers.items():
            patch.setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # optimisers ask it about CUDA graphs
        patch.setattr(torch.cuda.device, "__enter__", lambda _: None)
        patch.setattr(torch.cuda.device, "__exit__", lambda *_: None)
        patch.setattr("clipsieve.hardware._copying_stream", lambda _: _Stream("cpu"))
        patch.setattr(torch.autocast, "__init__", autocast_on_cpu)
        patch.setattr(threading.Thread, "run", run_on_card)
        yield card
