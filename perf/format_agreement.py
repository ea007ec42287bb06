"""Takes a real transformers checkpoint in, adapts it, exports it, and compares the cosines in each library.

    python perf/format_agreement.py POOL [--model NAME] [--twin NAME] [--pairs N] [-s KEY=VALUE]

The first N pairs of POOL are the pool, and the next N / 3 the target. --twin has the same weights, for open_clip.
"""

import argparse
import os
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import torch
from PIL import Image

import clipsieve
from clipsieve.io.images import decode_image
from clipsieve.models.export import export_model
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source


def write_pairs(pool: str, count: int, scratch: Path) -> tuple[list[Image.Image], list[str]]:
    read = (pair for shard in open_pool(Source(path=pool), "pool") for pair in shard.read())
    pairs = list(islice(read, count + count // 3))
    images = [decode_image(pair.image) for pair in pairs]
    table = pd.DataFrame({"image": f"{pair.uid}.png", "caption": pair.caption} for pair in pairs)
    for image, name in zip(images, table["image"], strict=True):
        image.save(scratch / name)
    table[:count].to_csv(scratch / "pool.csv", index=False)
    table[count:].to_csv(scratch / "target.csv", index=False)
    return images[:count], table["caption"][:count].tolist()


def clip_scores(settings: dict[str, object]) -> pd.Series:
    folder = clipsieve.run(settings, params=os.devnull, until="score")["score"].path
    return pd.concat(map(pd.read_parquet, folder.glob("*.parquet"))).set_index("uid")["clip_score"]


def in_open_clip(folder: Path, images: list[Image.Image], texts: list[str]) -> np.ndarray:
    name = f"local-dir:{folder}"
    model, preprocess = open_clip.create_model_from_pretrained(name)
    image, text = model.eval()(torch.stack([*map(preprocess, images)]), open_clip.get_tokenizer(name)(texts))[:2]
    return (image @ text.T).numpy()


def in_transformers(folder: Path, images: list[Image.Image], texts: list[str]) -> np.ndarray:
    from transformers import AutoModel, AutoProcessor

    inputs = AutoProcessor.from_pretrained(folder)(images=images, text=texts, return_tensors="pt")
    result = AutoModel.from_pretrained(folder)(**inputs)
    return (result.image_embeds @ result.text_embeds.T).numpy()


def in_sentence_transformers(folder: Path, images: list[Image.Image], texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return model.similarity(model.encode(images), model.encode(texts)).numpy()


def in_onnxruntime(folder: Path, images: list[Image.Image], texts: list[str]) -> np.ndarray:
    from clipsieve.models.convert.to_onnx import USAGE

    exec(USAGE.replace("THIS_FOLDER", str(folder)), variables := {"images": images, "texts": texts})
    return variables["cosines"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--twin", default="hf-hub:timm/ViT-B-16-SigLIP", help="empty if it has none")
    parser.add_argument("--pairs", type=int, default=36)
    parser.add_argument("-s", dest="changes", action="append", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        images, texts = write_pairs(args.pool, args.pairs, scratch)
        settings = {f"{role}.path": f"{folder}/{role}.csv" for role in ("pool", "target")}
        settings |= {"workdir": f"{folder}/work", "model.name": args.model, "tracking.enabled": False}
        settings |= dict(change.split("=", 1) for change in args.changes)
        if args.twin:
            gaps = (clip_scores(settings) - clip_scores(settings | {"model.name": args.twin})).abs()
            print(f"clip_score against {args.twin}: at most {gaps.max():.4f}, on average {gaps.mean():.4f}", flush=True)

        trained = clipsieve.run(settings, params=os.devnull, until="train")["train"]
        print(trained.summary["headline"], flush=True)
        libraries = {"transformers": [in_transformers, in_sentence_transformers], "onnx": [in_onnxruntime]}
        with torch.no_grad():
            expected = in_open_clip(trained.path, images, texts)
            for format, loaders in libraries.items():
                export_model(trained.path, format, scratch / format)
                for cosines in loaders:
                    gap = abs(cosines(scratch / format, images, texts) - expected).max()
                    print(f"{cosines.__name__}: {expected.size:,} cosines within {gap:.5f} of open_clip's", flush=True)


if __name__ == "__main__":
    main()
