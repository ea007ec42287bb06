"""A transformers CLIP or SigLIP checkpoint as an open_clip folder."""

import json
import math
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import open_clip
import torch
import transformers
from safetensors.torch import save_file
from transformers.activations import ACT2FN

from clipsieve.models.convert import Unconvertible
from clipsieve.models.convert.agreement import in_open_clip, in_transformers, require_agreement
from clipsieve.models.convert.preprocessing import import_preprocessing
from clipsieve.models.convert.tokenizer import import_tokenizer
from clipsieve.models.convert.weights import activation_name, to_open_clip
from clipsieve.models.folders import CONFIG_FILE, WEIGHTS_FILE
from clipsieve.models.split import load_open_clip
from clipsieve.progress import log

LEGACY_END_TOKEN = 2  # transformers takes this to mean that the end token is the one with the highest number
TIMM_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


def save_as_open_clip(folder: Path, out: Path) -> None:
    model, processor = load_transformers(folder)
    is_siglip, tokenizer = model.config.model_type == "siglip", processor.tokenizer
    # A tower may have spare rows. But where transformers finds no vocabulary, it makes a tokenizer of markers alone.
    tokens, rows = len(tokenizer), model.config.text_config.vocab_size
    if not rows / 2 < tokens <= rows:
        raise Unconvertible(f"its tokenizer is another model's, with {tokens:,} tokens for a text tower of {rows:,}")
    preprocess = import_preprocessing(processor.image_processor, model.config.vision_config.image_size)
    config = _siglip(model.config) if is_siglip else _clip(model.config, tokenizer)
    with torch.device("meta"):
        empty = (open_clip.CustomTextCLIP if is_siglip else open_clip.CLIP)(**config).state_dict()
    save_file(to_open_clip(model.state_dict(), empty, model.config), out / WEIGHTS_FILE)

    # SigLIP 2 was trained on lower case, and its files say so, but the tokenizer that they name ignores that.
    lower_case = bool(tokenizer.init_kwargs.get("do_lower_case"))
    is_canonical = isinstance(tokenizer, transformers.SiglipTokenizer)
    clean = "canonicalize" if is_canonical else "lower" if lower_case else "whitespace"
    # Given any name, open_clip reads the tokenizer from the model's own folder.
    config["text_cfg"] |= {"hf_tokenizer_name": ".", "tokenizer_kwargs": {"clean": clean}}
    import_tokenizer(tokenizer, out)
    whole = {"model_cfg": config | {"custom_text": is_siglip}, "preprocess_cfg": preprocess}
    (out / CONFIG_FILE).write_text(json.dumps(whole, indent=2))
    require_agreement(in_open_clip(load_open_clip(out), out), in_transformers(model, processor, lower_case))


def load_transformers(folder: Path) -> tuple[Any, Any]:
    """The model, in fp32, and its processor. No code from the folder is run."""
    quieten_transformers()
    try:
        model, loaded = transformers.AutoModel.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation="sdpa",  # config.json may ask for FlashAttention, or for a kernel's code from the Hub
            return_dict=True,
            output_loading_info=True,
        )
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except UnpicklingError:  # whose own message tells how to turn the protection off
        raise Unconvertible("its weights file is damaged, or holds objects that could run code when read") from None
    except Exception as error:  # each library under transformers has its own error for a damaged file
        raise Unconvertible(f"transformers cannot load it ({type(error).__name__}: {str(error)[:200]})") from None
    if missing := sorted(loaded["missing_keys"]):  # which transformers fills with random numbers
        kind = (model.config.architectures or [type(model).__name__])[0]
        raise Unconvertible(f"it is a {kind} that lacks {len(missing)} of the two towers' weights, as {missing[-1]}")
    parts, extra = {name for name, _ in model.named_children()}, sorted(loaded["unexpected_keys"])
    if inside := [name for name in extra if name.partition(".")[0] in parts]:  # as of a LoRA that was never merged
        raise Unconvertible(f"its towers hold weights that a stock model would ignore, as {inside[0]}")
    if extra:
        log.warning("only the two towers are used, and not %d other weights, as %s", len(extra), extra[0])
    return model, processor


def quieten_transformers() -> None:
    """Its bars fill a pod's log with control codes, and it warns about its own defaults for SigLIP."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()


def _clip(config: Any, tokenizer: Any) -> dict[str, Any]:
    vision, text = config.vision_config, config.text_config
    if (_activation(vision) == "quick_gelu") != (_activation(text) == "quick_gelu"):
        raise Unconvertible("only one of its towers uses quick_gelu, which open_clip sets for both")
    if text.eos_token_id not in (LEGACY_END_TOKEN, tokenizer.eos_token_id):
        raise Unconvertible(f"it pools token {text.eos_token_id}, but its texts end in {tokenizer.eos_token_id}")
    pooling = {} if text.eos_token_id == LEGACY_END_TOKEN else {"pool_type": "eos", "eos_id": text.eos_token_id}
    shape = {"image_size": vision.image_size, "patch_size": vision.patch_size}
    return {
        "embed_dim": config.projection_dim,
        "quick_gelu": _activation(text) == "quick_gelu",
        "vision_cfg": _transformer(vision) | shape | {"head_width": vision.hidden_size // vision.num_attention_heads},
        "text_cfg": _text(text) | pooling,
    }


def _siglip(config: Any) -> dict[str, Any]:
    vision, text = config.vision_config, config.text_config
    if not getattr(vision, "vision_use_head", True):
        raise Unconvertible("its image tower has no pooling head, and so gives no embedding")
    trunk = {
        "img_size": vision.image_size,
        "patch_size": vision.patch_size,
        "embed_dim": vision.hidden_size,
        "depth": vision.num_hidden_layers,
        "num_heads": vision.num_attention_heads,
        "mlp_ratio": _mlp_ratio(vision),
        "act_layer": TIMM_ACTIVATIONS[_activation(vision)],
    }
    return {
        "embed_dim": vision.hidden_size,
        "init_logit_bias": -10,
        "quick_gelu": _activation(text) == "quick_gelu",
        "vision_cfg": {
            "image_size": vision.image_size,
            "timm_model_name": "vit_base_patch16_siglip_224",  # for its kind; `trunk` replaces every size
            "timm_model_kwargs": trunk,
            "timm_pool": "map",
            "timm_proj": "none",
        },
        "text_cfg": _text(text) | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    }


def _text(tower: Any) -> dict[str, Any]:
    sizes = {"context_length": tower.max_position_embeddings, "vocab_size": tower.vocab_size}
    return _transformer(tower) | sizes | {"heads": tower.num_attention_heads}


def _transformer(tower: Any) -> dict[str, Any]:
    return {
        "width": tower.hidden_size,
        "layers": tower.num_hidden_layers,
        "mlp_ratio": _mlp_ratio(tower),
        "norm_kwargs": {"eps": tower.layer_norm_eps},
    } | ({"act_kwargs": {"approximate": "tanh"}} if _activation(tower) == "gelu_pytorch_tanh" else {})


def _mlp_ratio(tower: Any) -> float:
    """open_clip and timm round the width times this down, so it must not be a hair too small."""
    ratio: float = tower.intermediate_size / tower.hidden_size
    return ratio if ratio * tower.hidden_size >= tower.intermediate_size else math.nextafter(ratio, math.inf)


def _activation(tower: Any) -> str:
    return activation_name(ACT2FN[tower.hidden_act])
