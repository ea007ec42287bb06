"""Every tokenizer as one `tokenizer.json`, which transformers and the tokenizers library read as it is."""

import json
import re
import string
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTokenizer, SiglipTokenizer
from transformers.utils.sentencepiece_model_pb2_new import ModelProto  # type: ignore[attr-defined]

from clipsieve.models.convert import Unconvertible

CLIP_MARKERS = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
# The repairs of open_clip's that captions often need. A tokenizer's file cannot mend a wrong encoding.
REPAIRS = {
    "&amp;": "&",
    "&lt;": "<",
    "&gt;": ">",
    "&quot;|[\u201c-\u201f]": '"',
    "&apos;|&#39;|&#x27;|[\u02bc\u2018-\u201b]": "'",
    "&nbsp;": " ",
} | {ligature: unicodedata.normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄ"}


def import_tokenizer(tokenizer: Any, out: Path) -> None:
    """From transformers. The cleaning that SigLIP's own does in Python is left to open_clip."""
    backend = _from_sentencepiece(tokenizer) if isinstance(tokenizer, SiglipTokenizer) else _backend_of(tokenizer)
    _save(backend, _settings_of(tokenizer), out)


def export_tokenizer(tokenizer: Any, out: Path, **settings: object) -> None:
    """From open_clip, with its cleaning built in. It pads to the full length unless it is told otherwise."""
    if isinstance(tokenizer, HFTokenizer):
        backend, own = _backend_of(tokenizer.tokenizer), _settings_of(tokenizer.tokenizer)
    elif isinstance(tokenizer, SimpleTokenizer):
        vocabulary = {CLIP_MARKERS.get(token, token): number for token, number in tokenizer.encoder.items()}
        clip = CLIPTokenizer(vocabulary, list(tokenizer.bpe_ranks))
        # open_clip pads with token 0. That is an exclamation mark, which must stay plain text in a caption.
        backend, own = _backend_of(clip), _settings_of(clip) | {"pad_token": "!", "split_special_tokens": True}
    else:
        raise Unconvertible(f"its tokenizer is a {type(tokenizer).__name__}")
    if "pad_token" not in own:
        raise Unconvertible("its tokenizer has no padding token")

    backend = _with_cleaning(backend, tokenizer.clean_fn)
    length, padding = tokenizer.context_length, own["pad_token"]
    backend.enable_truncation(length)
    backend.enable_padding(length=length, pad_token=padding, pad_id=backend.token_to_id(padding))
    settings |= {"model_max_length": length, "padding": "max_length", "truncation": True}
    _save(backend, own | settings, out)


def _from_sentencepiece(tokenizer: Any) -> Tokenizer:
    """transformers' own converter reads the file through sentencepiece, which needs a newer protobuf than MLflow."""
    model = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    backend = Tokenizer(models.Unigram(pieces, model.trainer_spec.unk_id, model.trainer_spec.byte_fallback))
    characters = model.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Precompiled(characters)] if characters else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(" +"), " "), normalizers.Strip()])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = tokenizer.eos_token, tokenizer.eos_token_id
    backend.post_processor = processors.TemplateProcessing(single=["$A", end[0]], special_tokens=[end])
    backend.add_tokens(list(tokenizer.added_tokens_decoder.values()))
    return backend


def _with_cleaning(backend: Tokenizer, clean: Callable[[str], str]) -> Tokenizer:
    described = json.loads(backend.to_str())
    for token in described["added_tokens"]:  # cleaned, `</s>` would be found in every word with an s
        token["normalized"] &= clean(token["content"]) == token["content"]
    backend = Tokenizer.from_str(json.dumps(described))
    backend.normalizer = normalizers.Sequence([*_cleaning(clean), *filter(None, [backend.normalizer])])
    return backend


def _cleaning(clean: Callable[[str], str]) -> list[normalizers.Normalizer]:
    """The steps of one of open_clip's cleaning functions, found by trying it."""
    replacements = dict(REPAIRS)
    for replacement in (" ", ""):
        if signs := [sign for sign in string.punctuation if clean(f"a{sign}a") == f"a{replacement}a"]:
            replacements["|".join(map(re.escape, signs))] = replacement
    replacements[r"\s+"] = " "
    steps = [normalizers.Replace(Regex(pattern), text) for pattern, text in replacements.items()]
    return [normalizers.NFC(), *steps, normalizers.Strip(), *([normalizers.Lowercase()] if clean("A") == "a" else [])]


def _backend_of(tokenizer: Any) -> Tokenizer:
    """A copy, without the padding and the truncation of the last call."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Unconvertible(f"its tokenizer is a {type(tokenizer).__name__}, which has no tokenizer.json")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return backend


def _settings_of(tokenizer: Any) -> dict[str, Any]:
    """Its markers, and whether they are plain text in a caption."""
    markers = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return markers | ({"split_special_tokens": True} if tokenizer.split_special_tokens else {})


def _save(backend: Tokenizer, settings: dict[str, Any], out: Path) -> None:
    """Under the generic class: a model's own class would build its usual steps again, in place of the file's."""
    backend.save(str(out / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (out / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
