"""An open_clip model as a stock transformers CLIP or SigLIP, which sentence-transformers loads too."""

import json
from pathlib import Path
from typing import Any

import open_clip
import torch
import transformers
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from timm.models import VisionTransformer as TimmVisionTransformer

from clipsieve.models.convert import Unconvertible
from clipsieve.models.convert.agreement import Runnable, in_transformers
from clipsieve.models.convert.from_transformers import LEGACY_END_TOKEN, load_transformers, quieten_transformers
from clipsieve.models.convert.preprocessing import export_preprocessing
from clipsieve.models.convert.tokenizer import export_tokenizer
from clipsieve.models.convert.weights import activation_name, to_transformers

USAGE = """\
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained("THIS_FOLDER"), AutoProcessor.from_pretrained("THIS_FOLDER")
inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
logits = model(**inputs).logits_per_image
"""


def save(model: Any, folder: Path, out: Path) -> Runnable:
    quieten_transformers()
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    config = _clip(model, tokenizer) if isinstance(model.visual, VisionTransformer) else _siglip(model, tokenizer)
    with torch.device("meta"):
        twin = transformers.AutoModel.from_config(config)
    twin.load_state_dict(to_transformers(model.state_dict(), twin.state_dict(), config), assign=True)
    twin.save_pretrained(out)
    del twin

    is_siglip = config.model_type == "siglip"
    # SigLIP reads its padding, so it must get no mask.
    export_tokenizer(tokenizer, out, model_input_names=["input_ids"] if is_siglip else ["input_ids", "attention_mask"])
    export_preprocessing(model, out)
    _write_sentence_transformers_files(out, "max_length" if is_siglip else "longest")
    return in_transformers(*load_transformers(out))


def _clip(model: Any, tokenizer: Any) -> Any:
    visual, text = model.visual, _text(model, tokenizer)
    if visual.attn_pool is not None or visual.pool_type != "tok":
        raise Unconvertible("its image tower does not pool the class token, as transformers' CLIP does")
    if tokenizer.eot_token_id != tokenizer.vocab_size - 1 and _text_pooling(model) == "argmax":
        text["eos_token_id"] = LEGACY_END_TOKEN
    vision = _transformer(visual.transformer) | _patches(visual.image_size, visual.patch_size)
    # Each tower repeats the width, for those who load it alone.
    width = {"projection_dim": visual.proj.shape[1]}
    return transformers.CLIPConfig(vision_config=vision | width, text_config=text | width, **width)


def _siglip(model: Any, tokenizer: Any) -> Any:
    trunk = getattr(model.visual, "trunk", model.visual)
    if not (isinstance(trunk, TimmVisionTransformer) and trunk.global_pool == "map"):
        raise Unconvertible(f"its image tower, a {type(trunk).__name__}, is neither CLIP's ViT nor SigLIP's")
    if list(model.visual.head.parameters()):
        # P(x + mlp(norm(x))) would need Px in the sum and x in the norm, and that SigLIP has one vector for both.
        raise Unconvertible(
            "it has an image projection, as train.scope=both_heads adds, which transformers' SigLIP lacks and which "
            "cannot be folded exactly into the layers before it. Other scopes add none"
        )
    block: Any = trunk.blocks[0]
    vision = _patches(trunk.patch_embed.img_size, trunk.patch_embed.patch_size) | {
        "hidden_size": trunk.embed_dim,
        "intermediate_size": block.mlp.fc1.out_features,
        "num_hidden_layers": len(trunk.blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": activation_name(block.mlp.act),
        "layer_norm_eps": block.norm1.eps,
    }
    text = _text(model, tokenizer) | {"projection_size": trunk.embed_dim}
    return transformers.SiglipConfig(vision_config=vision, text_config=text)


def _text(model: Any, tokenizer: Any) -> dict[str, Any]:
    tower = getattr(model, "text", model)
    if not hasattr(tower, "positional_embedding"):
        raise Unconvertible(f"its text tower, a {type(tower).__name__}, is neither CLIP's nor SigLIP's")
    return _transformer(tower.transformer) | {
        "vocab_size": tower.token_embedding.num_embeddings,
        "max_position_embeddings": len(tower.positional_embedding),
        "pad_token_id": tokenizer.pad_token_id or 0,
        "bos_token_id": tokenizer.sot_token_id,
        "eos_token_id": tokenizer.eot_token_id,
    }


def _text_pooling(model: Any) -> str:
    return str(model.text.pool_type if hasattr(model, "text") else model.text_pool_type)


def _transformer(transformer: Any) -> dict[str, Any]:
    block = transformer.resblocks[0]
    if type(block) is not ResidualAttentionBlock:
        raise Unconvertible(f"transformers has no {type(block).__name__}")
    return {
        "hidden_size": block.mlp.c_fc.in_features,
        "intermediate_size": block.mlp.c_fc.out_features,
        "num_hidden_layers": len(transformer.resblocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": activation_name(block.mlp.gelu),
        "layer_norm_eps": block.ln_1.eps,
    }


def _patches(image_size: tuple[int, int], patch_size: tuple[int, int]) -> dict[str, Any]:
    if len(set(image_size)) > 1 or len(set(patch_size)) > 1:
        raise Unconvertible("its images or patches are not square")
    return {"image_size": image_size[0], "patch_size": patch_size[0]}


def _write_sentence_transformers_files(out: Path, padding: str) -> None:
    """Without them it pads to the longest text of a batch, and SigLIP's embeddings are silently wrong."""
    towers = {
        tower: {"method": f"get_{tower}_features", "method_output_name": "pooler_output"} for tower in ("text", "image")
    }
    module = "sentence_transformers.base.modules.transformer.Transformer"
    files = {
        "modules.json": [{"idx": 0, "name": "0", "path": "", "type": module}],
        "sentence_bert_config.json": {
            "transformer_task": "feature-extraction",
            "modality_config": towers,
            "module_output_name": "sentence_embedding",
            "processing_kwargs": {"text": {"padding": padding}},
        },
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=2))
