"""Our fp32 figures beside clip-benchmark's, on a folder of benchmarks in its layout. Needs `clip-benchmark`."""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from clip_benchmark import cli
from torch import Tensor

from clipsieve.evaluation.examples import stored_examples
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.evaluation.zeroshot import texts_of
from clipsieve.methods.heads import project
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.split import load_split
from clipsieve.readers.benchmarks.benchmark import Benchmark
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.settings.load import settings_from
from clipsieve.stages.evaluate import score_alone
from clipsieve.stages.job import Job

THEIR_NAMES = {name: name for name in ("acc1", "acc5", "mean_per_class_recall", "mean_average_precision")} | {
    f"{side}_recall_at_{k}": f"{side}_retrieval_recall@{k}" for side in ("image", "text") for k in (1, 5, 10)
}


class SharedTower:
    """A stock tower that runs on every `every`-th input, and on any that is not bit for bit one of ours.

    For the rest it hands back our output, which saves most of the time of a second pass in fp32.
    """

    def __init__(self, every: int) -> None:
        self.every, self.ours, self.seen, self.foreign, self.gaps = every, {}, 0, 0, []

    def remember(self, one_input: Tensor, output: Tensor) -> None:
        self.ours[self._key(one_input)] = output

    def encode(self, stock: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        outputs = [self.ours.get(self._key(item)) for item in batch]
        rows = [row for row, output in enumerate(outputs) if output is None or (self.seen + row) % self.every == 0]
        self.seen += len(batch)
        for row, output in zip(rows, stock(batch[rows]) if rows else (), strict=True):
            if outputs[row] is None:
                self.foreign += 1
            else:
                self.gaps.append(float((output - outputs[row]).norm() / output.norm()))
            outputs[row] = output
        return torch.stack(outputs)

    def __str__(self) -> str:
        return (
            f"{self.seen:,} inputs, {self.foreign} unlike ours; {len(self.gaps):,} more went through the stock tower, "
            f"and differ from our output by at most {max(self.gaps, default=0):.1e} of its length"
        )

    @staticmethod
    def _key(one_input: Tensor) -> bytes:
        return hashlib.sha256(one_input.numpy().tobytes()).digest()


def shared_towers(job: Job, benchmarks: list[Benchmark], every: int) -> tuple[SharedTower, SharedTower]:
    features = BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())
    inputs = ModelInputs(load_split(job.model_folder()))
    image, text = SharedTower(every), SharedTower(every)
    for benchmark in benchmarks:
        examples = stored_examples(job.store, benchmark)
        files, texts = benchmark.test.images(examples["locator"].to_pylist()), texts_of(benchmark, examples)
        for file, output in zip(files, project(features.images(benchmark), features.heads.image), strict=True):
            image.remember(inputs.normalized(torch.tensor(inputs.picture(file))[None])[0], output)
        outputs = project(features.texts(texts, benchmark.name), features.heads.text)
        for tokens, output in zip(inputs.tokens(texts), outputs, strict=True):
            text.remember(tokens, output)
    return image, text


def their_metrics(model: Path, folder: Path, benchmark: Benchmark) -> dict[str, float]:
    task = "zeroshot_retrieval" if benchmark.task == "retrieval" else "zeroshot_classification"
    with tempfile.NamedTemporaryFile() as output:
        command = ["clip_benchmark", "eval", "--model", f"local-dir:{model}", "--pretrained", "", "--task", task]
        command += ["--dataset", f"wds/{benchmark.name}", "--dataset_root", str(folder / benchmark.name)]
        command += ["--no_amp", "--quiet", "--num_workers", "0", "--recall_k", "1", "5", "10", "--output", output.name]
        with patch.object(sys, "argv", command):
            cli.main()
        return json.load(output)["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", type=Path)
    parser.add_argument("--model", default="hf-hub:timm/ViT-B-16-SigLIP")
    parser.add_argument("--workdir", default="work")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run the stock towers on one input in N")
    arguments = parser.parse_args()
    values = {"workdir": arguments.workdir, "model.name": arguments.model, "evaluate.path": arguments.benchmarks}
    job = Job(settings_from(values | {"embed.precision": "fp32"}))
    ours, benchmarks = score_alone(job)["benchmarks"], named_benchmarks(job.settings)
    image, text = shared_towers(job, benchmarks, arguments.every)
    load_stock = cli.load_clip

    @cache
    def load_shared(**options: object) -> tuple:
        model, transform, tokenizer = load_stock(**options | {"device": "cpu"})
        model.encode_image = partial(image.encode, model.encode_image)
        model.encode_text = partial(text.encode, model.encode_text)
        return model, transform, tokenizer

    lines, worst = [], 0.0
    with patch.object(cli, "load_clip", load_shared), patch.object(torch.cuda, "is_available", lambda: False):
        for benchmark in benchmarks:
            theirs, result = their_metrics(job.model_folder(), arguments.benchmarks, benchmark), ours[benchmark.name]
            for name, value in result["metrics"]["base"].items():
                if THEIR_NAMES.get(name) in theirs:
                    other = 100 * theirs[THEIR_NAMES[name]]
                    worst = max(worst, abs(value - other) / 100 * result["examples"])
                    lines.append(f"{benchmark.name:<20}{name:<24}{value:8.3f}{other:8.3f}")
    print(f"{'':<44}{'ours':>8}{'theirs':>8}", *lines, f"images: {image}", f"texts: {text}", sep="\n")
    print(f"the largest of {len(lines)} differences is {worst:.2f} images")
    sys.exit(worst > 1.001)


if __name__ == "__main__":
    main()
