"""One model's features of test images and prompts, as they enter its heads.

They are stored by content, weights and precision. So the base model passes over a benchmark once in a workdir's life,
a model that differs only in its heads never does, and new prompts cost no pass over the images.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.evaluation.examples import stored_examples
from clipsieve.evaluation.predictions import PREDICTIONS_FORMAT, Predictions
from clipsieve.evaluation.zeroshot import predict, texts_of
from clipsieve.features.embedding import encode_images
from clipsieve.features.renewal import key_with_decoder
from clipsieve.features.stored import read_heads, write_heads
from clipsieve.io.images import DECODER_REVISION, is_redrawn
from clipsieve.methods.heads import Heads
from clipsieve.models.locate import folder_identity
from clipsieve.progress import progress
from clipsieve.readers.benchmarks.benchmark import Benchmark
from clipsieve.readers.pairs import Pair, Skipped
from clipsieve.settings.inputs import Embed
from clipsieve.store.artifacts import Artifact, Store, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder

FEATURES_FORMAT = 1
ROWS_FILE = "rows.parquet"
TEXTS_PER_STEP = 512  # of the progress bar


class BenchmarkFeatures:
    """The model in `folder` is loaded only if something is not stored yet."""

    def __init__(self, store: Store, settings: Embed, folder: Path, same_texts: Self | None = None) -> None:
        """`same_texts` is of a model with the same text backbone, whose features then serve."""
        self._store, self._settings, self._folder, self._text_model = store, settings, folder, same_texts or self
        self.identity = folder_identity(folder, store)

    def images(self, benchmark: Benchmark) -> Tensor:
        """A row for each row of `stored_examples`, in fp32."""
        return torch.from_numpy(np.load(self._stored_images(benchmark).path / "image.npy")).float()

    def thumbnails(self, benchmark: Benchmark) -> np.ndarray:
        """16 × 16 grey versions of what the model saw."""
        return np.asarray(np.load(self._stored_images(benchmark).path / "thumbnail.npy"))

    def texts(self, texts: Sequence[str], label: str) -> Tensor:
        def write(out: Path) -> None:
            features = []
            with progress(label, len(texts), "texts") as advance:
                for start in range(0, len(texts), TEXTS_PER_STEP):
                    features.append(self._encoder.captions(texts[start : start + TEXTS_PER_STEP]))
                    advance(len(features[-1]))
            self._save(out / "text.npy", torch.cat(features), label)

        stored = self._store.make("benchmark_texts", self._key(texts), write)
        return torch.from_numpy(np.load(stored.path / "text.npy")).float()

    def predict_all(self, benchmarks: Sequence[Benchmark], heads: Heads | None = None) -> dict[str, Predictions]:
        """By benchmark: through `heads`, or through the model's own, in which case they are stored too."""

        def compute(benchmark: Benchmark) -> pa.Table:
            examples = stored_examples(self._store, benchmark)
            image, text = self.images(benchmark), self._text_model.texts(texts_of(benchmark, examples), benchmark.name)
            return predict(benchmark, examples, image, text, heads or self.heads)

        def write(benchmark: Benchmark, out: Path) -> Summary:
            pq.write_table(compute(benchmark), out / ROWS_FILE)
            return self._stored_images(benchmark).summary

        found = {}
        for benchmark in benchmarks:
            name, identity = benchmark.name, benchmark.identity(self._store.digest)
            if heads:
                rows, about = compute(benchmark), self._stored_images(benchmark).summary
            else:
                key = self._key([PREDICTIONS_FORMAT, DECODER_REVISION, identity])
                stored = self._store.make("benchmark_predictions", key, partial(write, benchmark))
                rows, about = pq.read_table(stored.path / ROWS_FILE), stored.summary
            if about.get("redrawn"):  # predictions from before the decoder's revision were made on other pictures
                identity = key_of(identity, DECODER_REVISION)
            predictions = Predictions(name, identity, benchmark.kind, benchmark.task, benchmark.metric, rows)
            found[name] = predictions.with_patients(stored_examples(self._store, benchmark)["patient"].to_numpy())
        return found

    @cached_property
    def heads(self) -> Heads:
        key = key_of(FEATURES_FORMAT, self.identity)
        return read_heads(self._store.make("model_heads", key, lambda out: write_heads(out, self._encoder.heads)).path)

    @cached_property
    def _encoder(self) -> "Encoder":
        from clipsieve.models.encoder import Encoder  # open_clip takes seconds to import

        return Encoder(self._folder, self._settings.precision, self._settings.batch_size)

    def _key(self, content: object) -> str:
        return key_of(FEATURES_FORMAT, content, self.identity, self._settings.precision)

    def _stored_images(self, benchmark: Benchmark) -> Artifact:
        examples = stored_examples(self._store, benchmark)

        def refuse(image: Skipped) -> None:  # a score on fewer images would not be this benchmark's score
            raise UserError(f"{image.uid} of {benchmark.name} cannot be read ({image.reason}); mend or remove it")

        def write(out: Path) -> Summary:
            locators = examples["locator"].to_pylist()
            names = dict(zip(locators, examples["name"].to_pylist(), strict=True))  # WinoGAViL repeats its images
            summary, encoder = {"redrawn": False}, self._encoder

            def pairs() -> Iterator[Pair]:
                for locator, file in zip(names, benchmark.test.images(list(names)), strict=True):
                    summary["redrawn"] = summary["redrawn"] or is_redrawn(file)
                    yield Pair(names[locator], "", file, locator)

            with progress(benchmark.name, len(names), "images") as advance:
                _, features, thumbnails = encode_images(pairs(), encoder, advance, refuse)
            places = {locator: place for place, locator in enumerate(names)}
            rows = [places[locator] for locator in locators]
            self._save(out / "image.npy", features[rows], benchmark.name)
            np.save(out / "thumbnail.npy", thumbnails[rows])
            return summary

        def images() -> Iterable[bytes]:
            return benchmark.test.images(examples["locator"].unique().to_pylist())

        bare_key = self._key(benchmark.test.identity(self._store.digest))
        key = key_with_decoder(self._store, "benchmark_images", [bare_key], images)
        return self._store.make("benchmark_images", key, write)

    def _save(self, file: Path, features: Tensor, label: str) -> None:
        features = features if self._encoder.dtype == torch.float32 else features.half()
        if not features.isfinite().all():
            raise UserError(f"the model gave non-finite features for {label}; try embed.precision=fp32")
        np.save(file, features.numpy())
