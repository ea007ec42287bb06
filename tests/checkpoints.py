"""Tiny transformers checkpoints with random weights, saved as transformers saves them."""

import io
import string
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from open_clip.tokenizer import bytes_to_unicode

# 30 / 22 * 22 is under 30 in floating point, and a ratio is how open_clip is told the width of its MLPs.
TOWER = {"hidden_size": 22, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def write_clip(folder, text=(), vision=(), images=(), **saving):
    letters = list(bytes_to_unicode().values())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "re", "red</w>", "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(numbered(tokens), [("r", "e"), ("re", "d</w>")])
    tokenizer.add_tokens(["patch"])  # as a fine-tune may, after which the end token is not the highest
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.CLIPConfig(
        text_config=TOWER | {"vocab_size": len(tokenizer), "max_position_embeddings": 48} | ends | dict(text),
        vision_config=VISION | dict(vision),
        projection_dim=12,
    )
    resizing = {"size": {"shortest_edge": 32}, "crop_size": SQUARE} | dict(images)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(**resizing), tokenizer)
    return write(folder, transformers.CLIPModel, config, processor, **saving)


def write_siglip(folder, text=(), vision=(), tokenizer=None, images=()):
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = tokenizer or sentencepiece_tokenizer(Path(scratch, "spiece.model"))
        config = transformers.SiglipConfig(
            text_config=TOWER | {"vocab_size": len(tokenizer), "max_position_embeddings": 48} | dict(text),
            vision_config=VISION | dict(vision),
        )
        images = transformers.SiglipImageProcessor(size=SQUARE, **dict(images))
        return write(folder, transformers.SiglipModel, config, transformers.SiglipProcessor(images, tokenizer))


def write_siglip2(folder):
    """At a fixed resolution it is a SigLIP with Gemma's tokenizer. The largest has a narrower text tower."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.printable.strip()]
    tokenizer = transformers.GemmaTokenizer(
        numbered(tokens), [], add_eos_token=True, padding_side="right", model_input_names=["input_ids"]
    )
    text = {"hidden_size": 16, "projection_size": TOWER["hidden_size"]}
    return write_siglip(folder, text, tokenizer=tokenizer, images={"resample": 2})


def sentencepiece_tokenizer(file):
    sentences = ["a red patch", "some green moss", "one blue cell", "the quick brown fox jumps over a lazy dog"]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(model := io.BytesIO()),
        vocab_size=288,
        byte_fallback=True,
        minloglevel=2,
        **ids,
    )
    file.write_bytes(model.getvalue())
    return transformers.SiglipTokenizer(str(file), model_input_names=["input_ids"])  # as Google publishes it


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def write(folder, kind, config, processor, dtype=torch.float32, **saving):
    """Norms and biases are random too, or swapping two of them would go unseen."""
    torch.manual_seed(0)
    model = kind(config)
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    model.to(dtype).save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return folder
