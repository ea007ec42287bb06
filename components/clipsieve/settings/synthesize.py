"""Settings of the synthesize stage."""

from typing import Annotated, Literal

from pydantic import Field

from clipsieve.settings.section import NOT_IDENTITY, Section

Scheduler = Literal["default", "ddim", "dpm", "euler_ancestral", "pndm"]

MOST_PAIRS = 4096  # matching takes memory in the square of this


class Synthesize(Section):
    pairs: int = Field(0, ge=0, le=MOST_PAIRS)
    """How many prototype pairs to make. 0 skips the stage."""
    decoder: Literal["unclip", "nearest"] = "unclip"
    """`unclip` generates an image for each prototype; `nearest` takes the real pair nearest it."""
    source: Literal["pool", "subset"] = "pool"
    """What is distilled: the pool as hygiene left it, or the selected subset."""
    drop: float = Field(0.2, ge=0, lt=1)
    """The share of pairs that is left out first: in each group of like images, those of lowest image-text cosine."""
    model: str = Field("hf-hub:stabilityai/stable-diffusion-2-1-unclip-small", pattern="^(hf-hub|local-dir):.")
    """The Stable unCLIP pipeline: `hf-hub:REPO` or `local-dir:PATH`. This and all below are for `unclip` alone."""
    examples: int = Field(32, ge=1)
    """How many of a prototype's images the decoder's own encoder averages."""
    guidance: float = Field(5, ge=1)
    """The scale of classifier-free guidance; 1 is none."""
    steps: int = Field(100, ge=1, lt=1000)
    """Denoising steps."""
    noise_level: int = Field(10, ge=0, lt=1000)
    """Noise added to the prototype. More gives images further from it."""
    scheduler: Scheduler = "default"
    """`default` is the pipeline's own; `dpm` is DPM-Solver++."""
    negative_prompt: str = ""
    """What the images should not show."""
    image_size: int = Field(224, ge=16, le=2048)
    """The side, in pixels, to which generated images are resized."""
    copies: Literal["redraw", "keep"] = "redraw"
    """A generated image that copies a real one is drawn again with another seed, or kept and flagged."""
    copy_correlation: float = Field(0.99, gt=0, le=1)
    """A generated image is a copy if its 16 × 16 grey thumbnail has this correlation with a real one's."""
    redraws: Annotated[int, NOT_IDENTITY] = Field(3, ge=0)
    """The run stops if a prototype still gives a copy after this many more tries."""
    batch_size: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Images generated at once. Unset: 8 on a GPU, 1 on a CPU."""
