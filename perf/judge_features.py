"""Builds the feature files that judge.py, selection_table.py and iwl.py read, with stock open_clip in fp32.

    python perf/judge_features.py DATA FEATURES

DATA holds `pool`, `target` and `benchmarks`, laid out as docs/reproducing.md says. FEATURES is a new folder.
"""

import argparse
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from common import local_model
from PIL import Image

BATCH_SIZE = 32
SWAPPED_SHARE, REPEATED_SHARE, REPEATS = 0.3, 0.02, 10
CLASSES, TEMPLATES = "classnames.txt", "zeroshot_classification_templates.txt"

Sample = dict[str, bytes]  # a shard's files for one pair, by extension


class StockModel:
    """Gives embeddings of unit length, in fp16."""

    def __init__(self, name: str) -> None:
        self.model, self.preprocess = open_clip.create_model_from_pretrained(name)
        self.model.eval().requires_grad_(False)
        self.tokenizer = open_clip.get_tokenizer(name)

    def images(self, samples: Sequence[Sample]) -> np.ndarray:
        files = [sample.get("jpg") or sample.get("png") or sample["webp"] for sample in samples]
        embeddings = []
        for start in range(0, len(files), BATCH_SIZE):
            pixels = [self.preprocess(Image.open(io.BytesIO(file))) for file in files[start : start + BATCH_SIZE]]
            embeddings.append(self.model.encode_image(torch.stack(pixels), normalize=True))
        return torch.cat(embeddings).half().numpy()

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        distinct, rows = np.unique(texts, return_inverse=True)
        batches = self.tokenizer(distinct.tolist()).split(BATCH_SIZE)
        return torch.cat([self.model.encode_text(batch, normalize=True) for batch in batches]).half().numpy()[rows]


def read_samples(folder: Path) -> list[Sample]:
    return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False))


def read_lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").splitlines()


def write_pairs(
    folder: Path, uids: Sequence[str], captions: Sequence[str], image: np.ndarray, text: np.ndarray
) -> None:
    """In DataComp's layout, with the prefix `siglip`."""
    folder.mkdir(parents=True)
    pq.write_table(pa.table({"uid": uids, "text": captions}), folder / "00000.parquet")
    np.savez(folder / "00000.npz", siglip_img=image, siglip_txt=text)


def write_pools(model: StockModel, data: Path, out: Path, random: np.random.Generator) -> None:
    """The pool as it is, and a noisy copy in which some pairs trade captions and a few are repeated."""
    samples = read_samples(data / "pool")
    uids = [json.loads(sample["json"])["uid"] for sample in samples]
    captions = [sample["txt"].decode() for sample in samples]
    image, text = model.images(samples), model.texts(captions)
    write_pairs(out / "pool", uids, captions, image, text)

    count = len(samples)
    swapped = random.choice(count, int(SWAPPED_SHARE * count), replace=False)
    repeated = random.choice(count, int(REPEATED_SHARE * count), replace=False)
    caption_of = np.arange(count)
    caption_of[swapped] = np.roll(swapped, 1)
    image_rows = random.permutation(np.concatenate([np.arange(count), repeated.repeat(REPEATS)]))
    text_rows = caption_of[image_rows]
    new_uids = [random.bytes(16).hex() for _ in image_rows]
    write_pairs(out / "noisy_pool", new_uids, [captions[row] for row in text_rows], image[image_rows], text[text_rows])


def target_captions(samples: Sequence[Sample], benchmarks: Path, random: np.random.Generator) -> Iterator[str]:
    """A pair that names its benchmark and its class gets one of that benchmark's prompts. Others keep their caption."""
    for sample in samples:
        record = json.loads(sample["json"])
        templates = benchmarks / record.get("source", "") / TEMPLATES
        if "label" in record and templates.is_file():
            yield random.choice(read_lines(templates)).replace("{c}", record["label"])
        else:
            yield sample["txt"].decode()


def benchmark_arrays(model: StockModel, folder: Path) -> dict[str, np.ndarray]:
    samples = read_samples(folder / "test")
    image = model.images(samples)
    if "cls" in samples[0]:
        classes, templates = read_lines(folder / CLASSES), read_lines(folder / TEMPLATES)
        prompts = model.texts([template.replace("{c}", name) for name in classes for template in templates])
        label = np.array([int(sample["cls"]) for sample in samples])
        return {"image": image, "prompts": prompts.reshape(len(classes), len(templates), -1), "label": label}
    owned = [(row, line) for row, sample in enumerate(samples) for line in sample["txt"].decode().splitlines()]
    rows, captions = zip(*owned, strict=True)
    return {"image": image, "text": model.texts(captions), "image_of_text": np.array(rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="FEATURES")
    parser.add_argument("--model", default="hf-hub:timm/ViT-B-16-SigLIP", help="or local-dir:PATH")
    parser.add_argument("--retrieval", action="store_true", help="keep retrieval sets; they count in the domain mean")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    (out / "benchmarks").mkdir(parents=True)
    model, random = StockModel(local_model(arguments.model, out)), np.random.default_rng(0)

    write_pools(model, data, out, random)
    target = read_samples(data / "target")
    uids = [json.loads(sample["json"])["uid"] for sample in target]
    captions = list(target_captions(target, data / "benchmarks", random))
    write_pairs(out / "target", uids, captions, model.images(target), model.texts(captions))
    for test in sorted(data.glob("benchmarks/*/test")):
        if arguments.retrieval or (test.parent / CLASSES).is_file():
            np.savez(out / "benchmarks" / f"{test.parent.name}.npz", **benchmark_arrays(model, test.parent))


if __name__ == "__main__":
    main()
