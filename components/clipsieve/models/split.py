"""Splits any open_clip CLIP or SigLIP model into two backbones and their heads, and joins them again.

Each head's weights are taken out and an identity is left in their place, so the model's own `encode_image` and
`encode_text` give the features that enter the heads, whatever the architecture.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipsieve.errors import UserError
from clipsieve.methods.heads import Heads
from clipsieve.models.folders import CONFIG_FILE, WEIGHTS_FILE, copy_support_files

# Where open_clip's towers keep their last linear map: a bare matrix or an nn.Linear.
IMAGE_HEADS = (
    "visual.proj",
    "visual.head.proj",
    "visual.head.mlp.fc2",
    "visual.attnpool.c_proj",
    "visual.trunk.head",
    "visual.trunk.head.fc",
)
TEXT_HEADS = ("text_projection", "text.text_projection", "text.proj", "text.proj.2")


@dataclass(frozen=True)
class SplitModel:
    folder: Path
    config: dict[str, Any]  # with a head for a tower that came without one
    backbone: Any  # the open_clip model, in evaluation mode, with frozen identities for heads
    heads: Heads
    image_head_name: str
    text_head_name: str
    own_vision_config: dict[str, Any]

    @property
    def image_head_added(self) -> bool:
        return bool(self.config["model_cfg"]["vision_cfg"] != self.own_vision_config)


class _WithoutInitialising(TorchFunctionMode):
    """Drawing random weights takes longer than reading the real ones, which replace every one of them."""

    STEPS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_"})

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changed = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(changed, nn.Parameter) and func.__name__ in self.STEPS:
            return changed
        return func(*args, **(kwargs or {}))


def load_open_clip(folder: Path) -> Any:
    """The stock model, in evaluation mode."""
    try:
        with _WithoutInitialising():
            return open_clip.create_model(f"local-dir:{folder}", require_pretrained=True).eval()
    except Exception as error:  # each library under open_clip has its own error for a damaged file
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise UserError(f"open_clip cannot load the model in {folder} ({cause}); check model.name") from None


def load_split(folder: Path) -> SplitModel:
    model = load_open_clip(folder)
    if not isinstance(model, open_clip.CLIP | open_clip.CustomTextCLIP):
        raise UserError(f"{folder} holds a {type(model).__name__}; set model.name to a CLIP or SigLIP model")
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    own_vision_config = dict(config["model_cfg"]["vision_cfg"])
    image = _find_head(model, IMAGE_HEADS) or _add_image_head(model, config["model_cfg"])
    text = _find_head(model, TEXT_HEADS) or _add_text_head(model, config["model_cfg"])
    heads = Heads(_take_head(model, image), _take_head(model, text), model.logit_scale.detach().clone().reshape(()))
    return SplitModel(folder, config, model, heads, image, text, own_vision_config)


def save_joined(model: SplitModel, heads: Heads, out: Path) -> None:
    """Write the backbone as it is now, with `heads`, as a folder that stock open_clip loads."""
    state = model.backbone.state_dict()
    for name, head in ((model.image_head_name, heads.image), (model.text_head_name, heads.text)):
        if name in state:
            state[name] = head
        elif f"{name}.bias" in state:
            state[f"{name}.weight"], state[f"{name}.bias"] = head[:-1].T, head[-1]
        else:
            state[f"{name}.weight"] = head.T
    state["logit_scale"] = heads.log_scale.reshape(state["logit_scale"].shape)
    config = model.config
    if model.image_head_added and heads.image.equal(torch.eye(len(heads.image))):
        del state[f"{model.image_head_name}.weight"]  # added, and never trained: the architecture stays the base's
        config = config | {"model_cfg": config["model_cfg"] | {"vision_cfg": model.own_vision_config}}
    copy_support_files(model.folder, out)
    (out / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    save_file({name: value.detach().cpu().contiguous() for name, value in state.items()}, out / WEIGHTS_FILE)


def _find_head(model: nn.Module, names: tuple[str, ...]) -> str | None:
    linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return next((name for name in names if name in linear or name in dict(model.named_parameters())), None)


def _add_image_head(model: Any, config: dict[str, Any]) -> str:
    config["vision_cfg"] |= {"timm_proj": "linear", "timm_proj_bias": False}
    model.visual.head.add_module("proj", _identity_layer(config["embed_dim"]))
    return "visual.head.proj"


def _add_text_head(model: Any, config: dict[str, Any]) -> str:
    width = config["embed_dim"]
    if config["text_cfg"].get("hf_model_name"):
        config["text_cfg"]["hf_proj_type"] = "linear"
        model.text.proj = _identity_layer(width)
        return "text.proj"
    config["text_cfg"] |= {"proj_type": "linear", "proj_bias": False}
    getattr(model, "text", model).text_projection = nn.Parameter(torch.eye(width))
    return "text.text_projection" if hasattr(model, "text") else "text_projection"


def _identity_layer(width: int) -> nn.Linear:
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def _take_head(model: nn.Module, name: str) -> Tensor:
    owner_name, _, attribute = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    layer = getattr(owner, attribute)
    if isinstance(layer, nn.Parameter):
        setattr(owner, attribute, nn.Parameter(torch.eye(len(layer)), requires_grad=False))
        return layer.detach()
    rows, width = [layer.weight.detach().T], layer.in_features
    layer.weight = nn.Parameter(torch.eye(width), requires_grad=False)
    if layer.bias is not None:
        rows.append(layer.bias.detach()[None])
        layer.bias = nn.Parameter(torch.zeros(width), requires_grad=False)
    return torch.cat(rows)
