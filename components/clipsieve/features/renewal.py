"""Features that an earlier image decoder made are kept, unless one of their files now gives another picture."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from clipsieve.io.images import DECODER_REVISION, is_redrawn
from clipsieve.progress import log
from clipsieve.store.artifacts import Store, Summary, key_of


def key_with_decoder(store: Store, kind: str, bare_keys: Sequence[str], images: Callable[[], Iterable[bytes]]) -> str:
    """Where the features of `images` are, or are to go. Any of `bare_keys` would do, and the first is preferred.

    The decoder's first revision stored features under a bare key. Only the files can tell whether those still hold,
    so they are read once, and the verdict is stored.
    """

    def is_stored(key: str) -> bool:
        return store.path(kind, key).is_dir()

    def judge(out: Path) -> Summary:
        log.info("features of an earlier release: looking for DICOM and microscope images, which are embedded again")
        return {"redrawn": any(map(is_redrawn, images()))}

    keys = [key_of(key, DECODER_REVISION) for key in bare_keys]
    found = next(filter(is_stored, (*keys, *bare_keys)), keys[0])
    is_stale = found in bare_keys and store.make("redrawn", key_of(found, DECODER_REVISION), judge).summary["redrawn"]
    return keys[0] if is_stale else found
