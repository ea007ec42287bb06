"""Settings of what goes in: the model, the pool and the target, and how they are embedded."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from clipsieve.settings.section import NOT_IDENTITY, Section

Precision = Literal["auto", "bf16", "fp32"]
LongCaptions = Literal["cut", "mean"]
Role = Literal["pool", "target"]

NO_COLUMN = "none"


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("it should be an encoding that Python knows, such as cp1252") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


Encoding = Annotated[str, AfterValidator(_known_encoding)]
OrNone = BeforeValidator(lambda value: NO_COLUMN if value is False or value == [] else value)


class Model(Section):
    name: str = "hf-hub:timm/ViT-B-16-SigLIP"
    """A CLIP or SigLIP, of open_clip or transformers: `hf-hub:REPO`, a folder, or a name with `model.pretrained`."""
    pretrained: str | None = None
    """For a plain name: one of open_clip's tags, or a weights file."""
    logit_scale: float | None = Field(None, gt=0)
    """Overrides the model's scale: the multiplier, not its logarithm."""


class Embed(Section):
    precision: Literal[Precision, "int8"] = "auto"
    """`auto` is 16 bits where the hardware has them, else fp32. `int8` is for a CPU without. Evaluation uses it too."""
    long_captions: LongCaptions = "cut"
    """A caption past the token limit is cut, or is the `mean` of windows that cover it. Evaluation always cuts."""
    screen: bool = False
    """Embed only the pool pairs whose captions suggest that they are near the target, and a random sample."""
    screen_sample: int | None = Field(None, ge=20)
    """Pairs in that sample, from which the screen learns. Unset: 5% of the pool, but from 400 to 32,768."""
    batch_size: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Images per forward pass. Unset: 256 on a GPU, 8 on a CPU."""
    max_unreadable: Annotated[float, NOT_IDENTITY] = Field(0.05, ge=0, le=1)
    """The run stops if a larger share of the pool or the target is unreadable. Up to ten pairs always pass."""

    @property
    def rounding(self) -> bool | str:
        """What stands for the precision in a key. `auto` and `bf16` allow the same rounding."""
        return self.precision if self.precision == "int8" else self.precision == "fp32"


class Source(Section):
    path: Annotated[str | None, NOT_IDENTITY] = None
    """A folder, file, glob or URL, or `benchmark:NAME/val`."""
    embeddings: str | None = None
    """A prefix P: read `P_img` and `P_txt` from the `.npz` beside each Parquet file, in place of images."""
    images: Annotated[str | None, NOT_IDENTITY] = None
    """The folder, archive or glob that holds a table's images. Unset: beside the table."""
    split: Literal["train", "val", "train+val", "train+unknown", "test"] | None = None
    """Which part to read, of data that names its splits. Unset: train for a pool; val, or else train, for a target."""
    image_column: str | None = None
    """The column, or the extension in a shard, that holds the image. Unset: one of the usual names."""
    caption_column: str | None = None
    """The column, JSON field or extension that holds the caption. Unset: one of the usual names."""
    uid_column: str | None = None
    """The column or JSON field that holds the uid. Unset: `uid`; a pair without one gets a hash of its content."""
    label_column: str | tuple[str, ...] | None = None
    """The column or JSON field that holds the class, or a list with a column for each label. Unset: found."""
    split_column: Annotated[str | None, OrNone] = None
    """The column or JSON field that names each row's split, or `none`. Unset: found by its name or its values."""
    group_column: Annotated[str | tuple[str, ...] | None, OrNone] = None
    """What holds the patient or case; a list such as `[site, patient]` is one id; or `none`. Unset: a usual name."""
    group_scope: str | None = None
    """Whose ids those are, such as a hospital's name. Ids match only between sources of the same scope."""
    templates: tuple[str, ...] = ()
    """Captions to make from classes, with `{c}` for the name. If set, they replace any captions in the data."""
    class_names: tuple[str, ...] | dict[str, str] = ()
    """The words for each class: a list for labels 0, 1, ..., or a mapping from labels or folder names."""
    class_level: int | None = Field(None, ge=1)
    """In nested folders, the level that names the class; 1 is the top."""
    encoding: Encoding = "utf-8-sig"
    """Of tables and caption files."""

    def __hash__(self) -> int:
        """Shards hold their source and are keys of caches, but a mapping of class names has no hash."""
        return hash(self.path)

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple((self.split or "train").split("+"))

    def asks_for(self, split: str | None) -> bool:
        """What names no split is always read."""
        return split is None or split in self.splits

    def with_splits(self, splits: tuple[str, ...]) -> "Source":
        return self.model_copy(update={"split": "+".join(splits)})

    def grouping(self) -> str:
        """The settings that change which pairs share a group. Empty by default."""
        return f"{self.group_column} {self.group_scope}" if self.group_column or self.group_scope else ""

    def reading(self) -> str:
        """The settings that change the pairs of a given file, for its identity. Empty by default."""
        others = {"path", "embeddings", "images", "split", "group_column", "group_scope"}
        changed = self.model_dump_json(exclude_defaults=True, exclude=others)
        return "" if changed == "{}" else f" {changed}"
