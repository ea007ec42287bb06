"""Tiny models and pools, made on the spot, that take the real code path."""

import io
import json
import tarfile
from hashlib import md5

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from perf.common import write_model as write_model
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "yellow": (200, 200, 40)}

TEXT = {"context_length": 16, "width": 16, "heads": 2, "layers": 2}
MODELS = {
    "clip": {
        "embed_dim": 12,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2},
        "text_cfg": TEXT,
    },
    # Shaped like the default model: no image projection, a text projection with a bias, and a logit bias.
    "siglip": {
        "embed_dim": 16,
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": 32,
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_model_kwargs": {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2},
            "timm_pool": "map",
            "timm_proj": "none",
        },
        "text_cfg": TEXT | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
}
SQUASH = {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bicubic", "resize_mode": "squash"}


def colour_image(colour, seed):
    """A PNG of coarse noise around one of COLOURS, different for each seed."""
    noise = np.random.default_rng(seed).normal(COLOURS[colour], 45, (6, 6, 3))
    file = io.BytesIO()
    Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((40, 36)).save(file, "PNG")
    return file.getvalue()


def colour_pairs(count, first=0):
    """(uid, image, caption) for each pair."""
    pairs = []
    for number in range(first, first + count):
        colour = list(COLOURS)[number % len(COLOURS)]
        caption = f"{('a', 'some', 'one')[number % 3]} {colour} patch"
        pairs.append((md5(str(number).encode()).hexdigest(), colour_image(colour, number), caption))
    return pairs


def write_tar(path, members):
    """`members` are (name, bytes), in order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_shards(folder, pairs, per_shard=25):
    for shard, start in enumerate(range(0, len(pairs), per_shard)):
        members = []
        for key, (uid, image, caption) in enumerate(pairs[start : start + per_shard]):
            members += [(f"{key:04}.png", image), (f"{key:04}.txt", caption.encode())]
            members += [(f"{key:04}.json", json.dumps({"uid": uid}).encode())] if uid else []
        write_tar(folder / f"{shard:05}.tar", members)
    return str(folder)


def write_benchmark(folder, count=24, first=10_000):
    """A classification set in clip_benchmark's layout."""
    members = []
    for number in range(count):
        label = number % len(COLOURS)
        image = colour_image(list(COLOURS)[label], first + number)
        members += [(f"s{number:07}.png", image), (f"s{number:07}.cls", str(label).encode())]
    write_tar(folder / "test" / "0.tar", members)
    (folder / "test" / "nshards.txt").write_text("1\n")
    (folder / "classnames.txt").write_text("\n".join(COLOURS) + "\n")
    (folder / "zeroshot_classification_templates.txt").write_text("a {c} patch\n")
    return str(folder)


def clustered_embeddings(count, seed, width=16, topics=range(8)):
    """(uids, image vectors, text vectors), of unit length, around a few fixed topics."""
    centres = np.random.default_rng(0).normal(size=(8, width))
    random = np.random.default_rng(seed + 1)
    shared = centres[random.choice(list(topics), count)] + 0.5 * random.normal(size=(count, width))
    image, text = (shared + 0.5 * random.normal(size=(count, width)) for _ in range(2))
    uids = [md5(f"{seed} {number}".encode()).hexdigest() for number in range(count)]
    return uids, *((it / np.linalg.norm(it, axis=1, keepdims=True)).astype(np.float32) for it in (image, text))


def write_embeddings(folder, uids, image, text, per_shard=100, captions=None):
    """DataComp's layout, with the prefix `toy`."""
    folder.mkdir(parents=True)
    captions = captions or [f"caption {uid}" for uid in uids]
    for shard, start in enumerate(range(0, len(uids), per_shard)):
        rows = slice(start, start + per_shard)
        table = pa.table({"uid": uids[rows], "text": captions[rows]})
        pq.write_table(table, folder / f"{shard:05}.parquet")
        np.savez(folder / f"{shard:05}.npz", toy_img=image[rows], toy_txt=text[rows])
    return str(folder)
