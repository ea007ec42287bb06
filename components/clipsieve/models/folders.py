"""What a model's folder holds, in open_clip's format or in transformers'. Imports no torch."""

import json
import shutil
from pathlib import Path
from typing import Any

from clipsieve.store.artifacts import MARKER

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILE = "open_clip_model.safetensors"
OPEN_CLIP_WEIGHTS = (WEIGHTS_FILE, "open_clip_pytorch_model.bin")
TRANSFORMERS_CONFIG = "config.json"
TRANSFORMERS_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TRANSFORMERS_TYPES = ("clip", "siglip")  # SigLIP 2 at a fixed resolution is of the type siglip
SUPPORT_PATTERNS = ("*.json", "*.txt", "*.model")
VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
# What goes along with the weights. A user's folder also holds logs and lists of training files, which must not.
TRAVELLING_PATTERNS = (
    *(CONFIG_FILE, TRANSFORMERS_CONFIG, "LICENSE.txt", "NOTICE.txt"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model"),
)
# Where transformers notes the place that it read from. Loading needs none of them.
PATH_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Files that tell what a folder holds in place of a model that we take.
OTHER_KINDS = {
    "adapter_config.json": "a PEFT adapter, which must be merged into its base model first",
    "0_CLIPModel": "a sentence-transformers folder, whose model is the folder 0_CLIPModel in it",
    "model_index.json": "a diffusers pipeline",
    "*.onnx": "an ONNX model",
    "*.gguf": "a GGUF model",
}


def read_config(file: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def support_files(folder: Path) -> list[Path]:
    """All that may be configuration, preprocessing or tokenizer. Stored identities are hashes of just these."""
    return sorted(file for pattern in SUPPORT_PATTERNS for file in folder.glob(pattern) if file.name != MARKER)


def copy_support_files(folder: Path, out: Path) -> None:
    """Those that open_clip needs, without the paths of the machine that saved them."""
    for file in support_files(folder):
        if any(map(file.match, TRAVELLING_PATTERNS)):
            shutil.copyfile(file, out / file.name)
    for name in (TRANSFORMERS_CONFIG, "tokenizer_config.json"):
        config = read_config(out / name)
        if (bare := _without_paths(config)) != config:
            (out / name).write_text(json.dumps(bare, indent=2))


def weights_files(folder: Path) -> list[Path]:
    """The kind that the folder's library prefers. PyTorch's own files are read by a loader that runs no code."""
    if not is_transformers(folder):
        patterns = *OPEN_CLIP_WEIGHTS, "*.safetensors", "*.bin", "*.pth"
        return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    for name in TRANSFORMERS_WEIGHTS:
        shards = read_config(folder / f"{name}.index.json").get("weight_map", {}).values()
        for files in ([folder / name], [folder / shard for shard in sorted(set(shards))]):
            if files and all(file.is_file() for file in files):
                return files
    return []


def is_transformers(folder: Path) -> bool:
    """Some repositories hold a model in both formats. open_clip's then needs no converting."""
    has_both = (folder / CONFIG_FILE).is_file() and _has(folder, "open_clip_*.safetensors", "open_clip_*.bin")
    config = read_config(folder / TRANSFORMERS_CONFIG)
    return config.get("model_type") in TRANSFORMERS_TYPES and "auto_map" not in config and not has_both


def is_coca(folder: Path) -> bool:
    config = read_config(folder / CONFIG_FILE).get("model_cfg")
    return isinstance(config, dict) and {"text_cfg", "multimodal_cfg"} <= config.keys()


def fault_of(folder: Path) -> str | None:
    """Why this is no model that we take, and the way out: the end of a sentence that begins with its name."""
    if not folder.is_dir():
        return "is not a folder; check model.name"
    if is_transformers(folder):
        return _transformers_fault(folder)
    if (folder / CONFIG_FILE).is_file():
        return _open_clip_fault(folder)
    if kind := _other_kind(folder):
        return f"is {kind}; set model.name to a CLIP, SigLIP or CoCa model in open_clip's or transformers' format"
    if (folder / TRANSFORMERS_CONFIG).is_file():
        return f"has a {TRANSFORMERS_CONFIG} that is not valid JSON, or names no model_type; mend or fetch it again"
    return f"has neither open_clip's {CONFIG_FILE} nor transformers' {TRANSFORMERS_CONFIG}; check model.name"


def _transformers_fault(folder: Path) -> str | None:
    if not weights_files(folder):
        return f"lacks its weights, which belong in {' or '.join(TRANSFORMERS_WEIGHTS)}, or in shards of these"
    parts = {"tokenizer": VOCABULARY_PATTERNS, "image processor": PROCESSOR_FILES}
    if missing := [part for part, patterns in parts.items() if not _has(folder, *patterns)]:
        return (
            f"lacks its {' and its '.join(missing)}; add those of the model that it was trained from, "
            "with AutoProcessor.from_pretrained(BASE).save_pretrained(FOLDER)"
        )
    return None


def _open_clip_fault(folder: Path) -> str | None:
    if not weights_files(folder):
        return f"has {CONFIG_FILE} but no weights; check model.name"
    try:
        named = read_config(folder / CONFIG_FILE)["model_cfg"]["text_cfg"]["hf_tokenizer_name"]
    except (KeyError, TypeError):  # CLIP's own tokenizer comes with open_clip, and loading reports a damaged file
        return None
    if named and not (_has(folder, *VOCABULARY_PATTERNS) and _has(folder, "tokenizer_config.json", "config.json")):
        return f"lacks its tokenizer's files; put them beside {CONFIG_FILE} in a folder, and name that"
    return None


def _other_kind(folder: Path) -> str | None:
    config = read_config(folder / TRANSFORMERS_CONFIG)
    kind = config.get("model_type")
    if "auto_map" in config:
        return f"a transformers model of the type {kind} that runs code of its own"
    if kind == "siglip2":
        return "a SigLIP 2 of variable resolution (NaFlex, of the type siglip2)"
    if kind:
        return f"a transformers model of the type {kind}"
    if "architecture" in config:
        return f"timm's {config['architecture']}, which has no text tower"
    return next((kind for pattern, kind in OTHER_KINDS.items() if _has(folder, pattern)), None)


def _without_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if key not in PATH_KEYS}


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
