"""What the measuring scripts share: timing a command, and generated inputs that no code was tuned on."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

if TYPE_CHECKING:
    from playwright.sync_api import Browser

CONFIG_PARTS = "model_cfg", "preprocess_cfg"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-sync"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(*command: object) -> Measured:
    started = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return Measured(time.perf_counter() - started, usage.ru_maxrss / 1e6, output)


def measure_clipsieve(settings: dict[str, object], *command: str) -> Measured:
    """A command on the defaults and `settings`."""
    from clipsieve.orchestration.deployment import set_arguments

    options = set_arguments({"tracking.enabled": False} | settings)
    return measure(sys.executable, "-m", "clipsieve", *command, "-p", os.devnull, *options)


def run_clipsieve(settings: dict[str, object], until: str) -> tuple[Measured, dict[str, float]]:
    """The whole command, and the seconds of each stage."""
    measured = measure_clipsieve(settings, "run", "--until", until, "--json")
    return measured, {stage: result["seconds"] for stage, result in json.loads(measured.output).items()}


@contextmanager
def reviewing(*arguments: str) -> Iterator[tuple[int, str]]:
    """The process id of `clipsieve review`, and its page's address."""
    command = [sys.executable, "-m", "clipsieve", "review", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.pid, server.stdout.readline().strip() or sys.exit(f"{command} failed")
        finally:
            server.terminate()


@contextmanager
def chromium() -> Iterator["Browser"]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def local_model(name: str, scratch: Path) -> str:
    """The model as a folder, so that no side's time includes asking the Hub."""
    from clipsieve.models.locate import locate_model
    from clipsieve.settings.inputs import Model
    from clipsieve.store.artifacts import Store

    return f"local-dir:{locate_model(Model(name=name), Store(scratch))}"


def write_model(
    folder: Path, config: dict[str, object], preprocess: dict[str, object] | None = None, seed: int = 0
) -> str:
    """Random weights in a folder that open_clip loads, for timing and for tests. Returns the value for `model.name`."""
    import open_clip
    import torch
    from safetensors.torch import save_model

    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    torch.manual_seed(seed)
    save_model(open_clip.create_model(f"local-dir:{folder}"), str(folder / "open_clip_model.safetensors"))
    return f"local-dir:{folder}"


def random_model(name: str, folder: Path, tiny: bool = False) -> str:
    """A ViT of open_clip's by its name, or like that in a `local-dir:`, made offline. `tiny` keeps only its inputs."""
    import open_clip

    if name.startswith("local-dir:"):
        source = Path(name.removeprefix("local-dir:"))
        config, preprocess = map(json.loads((source / "open_clip_config.json").read_bytes()).get, CONFIG_PARTS)
    else:
        source, config = None, open_clip.get_model_config(name)
        published = open_clip.get_pretrained_cfg(name, open_clip.list_pretrained_tags_by_model(name)[0])
        preprocess = {key: published[key] for key in ("mean", "std", "interpolation", "resize_mode")}
        if config["text_cfg"].pop("hf_tokenizer_name", None):  # CLIP's comes with open_clip
            config["text_cfg"]["vocab_size"] = 49408
    if tiny:
        narrow = {"width": 16, "layers": 2}
        config["embed_dim"] = 16
        config["vision_cfg"] = narrow | {
            "image_size": config["vision_cfg"]["image_size"],
            "patch_size": 32,
            "head_width": 8,
        }
        config["text_cfg"] |= narrow | {"heads": 2}
    model = write_model(folder, config, preprocess)
    for file in source.glob("*token*") if source else ():
        shutil.copy(file, folder)
    return model


def write_embeddings(folder: Path, rows: int, seed: int, topics: int = 1000, width: int = 768) -> Path:
    """Unit vectors around unevenly popular topics, in DataComp's layout with the prefix `made`."""
    folder.mkdir(parents=True)
    centres = np.random.default_rng(0).standard_normal((1000, width), np.float32)[:topics]
    popularity, random = 1 / np.arange(10, topics + 10), np.random.default_rng(seed)
    for shard, start in enumerate(range(0, rows, 10_000)):
        count = min(10_000, rows - start)

        def noise(scale: float, count: int = count) -> np.ndarray:
            return scale * (random.random((count, width), np.float32) - 0.5)

        meaning = centres[random.choice(topics, count, p=popularity / popularity.sum())] + noise(1.5)
        # Far more noise than meaning on the text side, so that cosines are as low as a real model's.
        image, text = (
            side / np.linalg.norm(side, axis=1, keepdims=True) for side in (meaning + noise(2), meaning + noise(24))
        )
        uids = [random.bytes(16).hex() for _ in range(count)]
        pq.write_table(pa.table({"uid": uids, "text": uids}), folder / f"{shard:05}.parquet")
        np.savez(folder / f"{shard:05}.npz", made_img=image.astype(np.float16), made_txt=text.astype(np.float16))
    return folder


def generated_jpeg(random: np.random.Generator, size: tuple[int, int], grain: int = 0) -> bytes:
    """Smooth noise. With a `grain` of 8 grey levels and a higher quality, it is as slow to decode as a photograph."""
    picture = Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize(size)
    if grain:
        picture = Image.fromarray(random.normal(np.asarray(picture), grain).clip(0, 255).astype(np.uint8))
    picture.save(file := io.BytesIO(), "JPEG", quality=90 if grain else 75)
    return file.getvalue()


def write_jpeg_shards(
    folder: Path,
    pairs: int,
    per_shard: int = 1000,
    size: tuple[int, int] = (512, 384),
    distinct: int | None = None,
    grain: int = 0,
) -> Path:
    """JPEGs as img2dataset saves them, each with a caption of its own. Past `distinct` images, they repeat."""
    import webdataset

    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    words = ["axial", "scan", "of", "the", "left", "right", "lung", "liver", "with", "small", "lesion", "stain"]
    images = (generated_jpeg(random, size, grain) for _ in range(distinct or pairs))
    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=per_shard, verbose=0) as writer:
        for number, image in zip(range(pairs), cycle(images) if distinct else images, strict=False):
            caption = " ".join(random.choice(words, random.integers(6, 30)))
            writer.write({"__key__": f"{number:09}", "jpg": image, "txt": caption})
    return folder
