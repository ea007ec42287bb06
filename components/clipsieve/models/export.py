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
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} exists and is not an empty folder; choose another --out")
    if entry := min(out.glob("*"), default=None):  # named, for it may be hidden, like the draft of a killed export
        raise UserError(f"{out} is not an empty folder: it holds {entry.name}; choose another --out")
    if format == "onnx" and not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise UserError('--format onnx needs onnxruntime and onnxscript; install the "onnx" extra')


def export_model(folder: Path, format: str, out: Path) -> float:
    """The files appear once they have passed the check. Returns how far its embeddings were from the source's."""
    from clipsieve.models.card import copy_card
    from clipsieve.models.convert.agreement import CAPTIONS, UNTIDY_CAPTIONS, in_open_clip, require_agreement
    from clipsieve.models.split import load_open_clip

    check_export(format, out)
    writer = import_module(f"clipsieve.models.convert.{FORMATS[format]}")
    model, out = load_open_clip(folder).requires_grad_(False), out.resolve()
    nearest = next(place for place in (out, *out.parents) if place.exists())  # on the disk that `out` is on
    with tempfile.TemporaryDirectory(prefix=".clipsieve-export-", dir=nearest) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        try:
            result = writer.save(model, folder, draft)
            distance = require_agreement(in_open_clip(model, folder), result, CAPTIONS + UNTIDY_CAPTIONS)
        except Unconvertible as error:
            others = " or ".join(other for other in FORMATS if other not in (format, "transformers"))
            raise UserError(f"this model cannot be exported to {format}: {error}; use --format {others}") from None
        copy_card(folder, draft, format, writer.USAGE)
        for file in draft.iterdir():  # safetensors ignores the umask, and would lock colleagues out
            file.chmod(draft.stat().st_mode & 0o666)
        _move_into_place(draft, out)
    return distance


def _move_into_place(draft: Path, out: Path) -> None:
    """An existing folder is filled and not replaced: it may be private, a mounted volume, or where a shell stands."""
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(out)
    elif any(entry != draft.parent for entry in out.iterdir()):
        raise UserError(f"something else has written to {out} meanwhile; choose another --out")
    else:
        for file in draft.iterdir():
            file.rename(out / file.name)
