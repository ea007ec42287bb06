"""A trained model's weights lie on the disk once, under two names: in the workdir, and in a registry beside it.

One file cannot mend itself, as two copies could. So if training changed few weights, they are kept apart, and the
file can be built again from them and the base model.
"""

import shutil
import stat
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.models.folders import WEIGHTS_FILE, weights_files
from clipsieve.store.artifacts import Artifact, Store, Summary

if TYPE_CHECKING:
    from torch import Tensor

KIND, CHANGES_FILE, CHANGES_FORMAT = "weight_changes", "changes.safetensors", 1
LARGEST_SHARE = 0.05  # of the weights: enough for the heads. To keep more would give back the room that the link saves.
WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def link_or_copy(file: Path, to: Path) -> None:
    """The file becomes read-only, since whoever saved over one name would change the other too."""
    to.unlink(missing_ok=True)
    try:
        file.chmod(file.stat().st_mode & ~WRITABLE)
        to.hardlink_to(file)
    except OSError:  # another disk, another user's file, or a file system without links
        shutil.copyfile(file, to)


def keep_changes(store: Store, identity: str, trained: Artifact, base: Path) -> None:
    """For the model of this `identity`, if its weights are linked."""
    weights = trained.path / WEIGHTS_FILE

    def write(out: Path) -> Summary:
        from safetensors.torch import save_file

        before, after = _weights_of(base), _weights_of(trained.path)
        changed = {name: value for name, value in after.items() if name not in before or not value.equal(before[name])}
        if sum(value.nbytes for value in changed.values()) > LARGEST_SHARE * weights.stat().st_size:
            return {}
        save_file(changed, out / CHANGES_FILE)
        place = {"base": str(base), "train": trained.key}
        return {"format": CHANGES_FORMAT, "names": list(after), "sha256": store.digest(weights)} | place

    if weights.stat().st_nlink > 1:
        store.make(KIND, identity, write, lambda kept: kept.summary.get("train", trained.key) == trained.key)


def rebuild_weights(store: Store, identity: str) -> None:
    """Puts the weights back into the output of train, if they can be built to the very bytes that were registered."""
    kept = store.find(KIND, identity)
    if kept is None or kept.summary.get("format") != CHANGES_FORMAT:
        return
    base, trained = Path(kept.summary["base"]), store.path("train", kept.summary["train"])
    if not (trained.is_dir() and weights_files(base)):
        return

    from safetensors.torch import load_file, save_file

    state = _weights_of(base) | load_file(kept.path / CHANGES_FILE)
    with tempfile.TemporaryDirectory(dir=store.workdir) as scratch:
        file = Path(scratch, WEIGHTS_FILE)
        save_file({name: state[name].contiguous() for name in kept.summary["names"] if name in state}, file)
        if store.digest(file) == kept.summary["sha256"]:
            shutil.copymode(kept.path / CHANGES_FILE, file)
            file.replace(trained / WEIGHTS_FILE)


def _weights_of(folder: Path) -> "dict[str, Tensor]":
    """In fp32, as a trained model has them."""
    from open_clip.factory import load_state_dict

    state = load_state_dict(str(weights_files(folder)[0]))
    return {name: value.float() if value.is_floating_point() else value for name, value in state.items()}
