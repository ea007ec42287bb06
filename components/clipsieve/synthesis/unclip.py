"""diffusers' Stable unCLIP as a decoder of prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.hardware import best_device
from clipsieve.settings.curation import Synthesize
from clipsieve.store.artifacts import Store
from clipsieve.synthesis.decoders import ADVICE, locate_decoder, weights_identity

SCHEDULERS = {
    "ddim": "DDIMScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "pndm": "PNDMScheduler",
}
IMAGES_PER_ENCODING = 32


@dataclass(frozen=True)
class ImageRequest:
    """One image to generate."""

    vector: Tensor  # not normalised
    encoder: str  # the identity of the weights that made `vector`; its width proves nothing
    caption: str
    seed: int


class Unclip:
    def __init__(self, settings: Synthesize, store: Store) -> None:
        folder, self._device, self._settings = locate_decoder(settings.model), best_device(), settings
        on_gpu = self._device.type == "cuda"
        self._dtype = torch.float16 if on_gpu else torch.float32
        self.batch_size = settings.batch_size or (8 if on_gpu else 1)
        self.encoder = weights_identity(folder / "image_encoder", store)
        for library in (diffusers, transformers):  # their bars fill a pod's log with control codes
            library.utils.logging.disable_progress_bar()
        try:
            pipeline = diffusers.StableUnCLIPImg2ImgPipeline.from_pretrained(folder, dtype=self._dtype)
        except Exception as error:  # each library under diffusers has its own error for a damaged file
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise UserError(f"diffusers cannot load {settings.model} ({cause}); {ADVICE}") from None
        if settings.scheduler != "default":
            scheduler = getattr(diffusers, SCHEDULERS[settings.scheduler])
            # Left to itself, DDIM clips to the range of pixels, and these are latents.
            pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.vae.enable_slicing()  # decoding a whole batch at 768 × 768 would set the peak of memory
        self._pipeline = pipeline.to(self._device)

    @torch.no_grad()
    def request(self, pictures: Sequence[Image.Image], caption: str, seed: int) -> ImageRequest:
        """For an image like the mean of `pictures`, as this decoder's own encoder sees them."""
        vectors = []
        for start in range(0, len(pictures), IMAGES_PER_ENCODING):
            batch = list(pictures[start : start + IMAGES_PER_ENCODING])
            pixels = self._pipeline.feature_extractor(images=batch, return_tensors="pt").pixel_values
            vectors.append(self._pipeline.image_encoder(pixels.to(self._device, self._dtype)).image_embeds)
        return ImageRequest(torch.cat(vectors).float().mean(0).cpu(), self.encoder, caption, seed)

    def decode(self, requests: Sequence[ImageRequest]) -> list[Image.Image]:
        """One image for each of up to `batch_size` requests, in order."""
        if foreign := {request.encoder for request in requests} - {self.encoder}:
            raise UserError(
                f"{self._settings.model} understands only its own image encoder ({self.encoder}), "
                f"but was given vectors of {min(foreign)}; embed the images with its encoder"
            )
        # Rounding depends on a batch's shape, and an image must not depend on how the work was shared out.
        batch, settings = [*requests, *[requests[0]] * (self.batch_size - len(requests))], self._settings
        images = self._pipeline(
            image_embeds=torch.stack([request.vector for request in batch]).to(self._device, self._dtype),
            prompt=[request.caption for request in batch],
            negative_prompt=[settings.negative_prompt] * len(batch) if settings.guidance > 1 else None,
            generator=[torch.Generator().manual_seed(request.seed) for request in batch],
            guidance_scale=settings.guidance,
            num_inference_steps=settings.steps,
            noise_level=settings.noise_level,
            output_type="np",
        ).images[: len(requests)]
        if not np.isfinite(images).all():  # as pixels, these would pass for black images
            raise UserError(f"{settings.model} gave non-finite images; lower synthesize.guidance, or check its weights")
        size = settings.image_size, settings.image_size
        return [image.resize(size, Image.Resampling.LANCZOS) for image in self._pipeline.numpy_to_pil(images)]
