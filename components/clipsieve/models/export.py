"""Writes a model in another library's format, and checks it there. Imports no torch until it works."""

import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.models.convert import Unconvertible

# Each is a module of `convert`, with `save` and the `USAGE` for its card.
FORMATS = {"transformers": "to_transformers", "onnx": "to_onnx", "open_clip": "to_open_clip"}


def check_export(format: str, out: Path) -> None:
    """What can be refused before any model is fetched."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder; choose another --out")
    if format == "onnx" and not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise UserError('--format onnx needs onnxruntime and onnxscript; install the "onnx" extra')


def export_model(folder: Path, format: str, out: Path) -> float:
    """`out` appears only once it has passed the check. Returns how far its embeddings were from the source's."""
    from clipsieve.models.card import copy_card
    from clipsieve.models.convert.agreement import CAPTIONS, UNTIDY_CAPTIONS, in_open_clip, require_agreement
    from clipsieve.models.split import load_open_clip

    check_export(format, out)
    writer = import_module(f"clipsieve.models.convert.{FORMATS[format]}")
    model, out = load_open_clip(folder).requires_grad_(False), out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        try:
            result = writer.save(model, folder, draft)
            distance = require_agreement(in_open_clip(model, folder), result, CAPTIONS + UNTIDY_CAPTIONS)
        except Unconvertible as error:
            others = "onnx or open_clip" if format == "transformers" else "open_clip"
            raise UserError(f"this model cannot be exported to {format}: {error}; use --format {others}") from None
        copy_card(folder, draft, format, writer.USAGE)
        for file in draft.iterdir():  # safetensors ignores the umask, and would lock colleagues out
            file.chmod(draft.stat().st_mode & 0o666)
        draft.replace(out)
    return distance
