"""Where pairs come from."""

from typing import Annotated

from clipsieve.pipeline.config.section import NOT_IDENTITY, Section


class Source(Section):
    path: Annotated[str | None, NOT_IDENTITY] = None
    """A folder, file, glob or URL."""
    embeddings: str | None = None
    """A prefix P: read `P_img` and `P_txt` from the `.npz` beside each Parquet file, in place of images."""
