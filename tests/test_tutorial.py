"""The tutorial's own commands, run by a shell on tiny data and a tiny model."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import open_clip
import torch
from mlflow import MlflowClient
from PIL import Image
from safetensors.torch import save_model

import toy
from clipsieve.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
DOMAIN, EVERYDAY = ("red", "green"), ("blue", "yellow")


def write_class_folders(folder, colours, per_class, first_seed):
    for number in range(per_class * len(colours)):
        colour = colours[number % len(colours)]
        (folder / colour).mkdir(parents=True, exist_ok=True)
        (folder / colour / f"{number}.png").write_bytes(toy.colour_image(colour, first_seed + number))


def write_data(folder):
    """As step 2 lays it out."""
    (folder / "pool" / "images").mkdir(parents=True)
    rows = ["image,caption"]
    for number, colour in enumerate((DOMAIN + EVERYDAY) * 40):
        (folder / "pool" / "images" / f"{number}.png").write_bytes(toy.colour_image(colour, number))
        rows.append(f"images/{number}.png,an image of {colour}")
    (folder / "pool" / "pairs.csv").write_text("\n".join(rows))
    write_class_folders(folder / "examples", DOMAIN, 16, first_seed=1000)
    write_class_folders(folder / "benchmarks" / "my_task" / "test", DOMAIN, 20, first_seed=2000)
    write_class_folders(folder / "benchmarks" / "everyday" / "test", EVERYDAY, 20, first_seed=3000)


def write_base_model(folder):
    """Like a real one, it knows the everyday classes, and sees the domain's images without knowing their names."""
    name = toy.write_model(folder, toy.MODELS["siglip"], toy.SQUASH)
    model, preprocess = open_clip.create_model_from_pretrained(name)
    files = [toy.colour_image(colour, seed=0) for colour in DOMAIN + EVERYDAY]
    pixels = torch.stack([preprocess(Image.open(io.BytesIO(file))) for file in files])
    tokens = open_clip.get_tokenizer(name)([f"an image of {word}" for word in ("rust", "moss", *EVERYDAY)])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(40):
        cosines = model.encode_image(pixels, normalize=True) @ model.encode_text(tokens, normalize=True).T
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(5 * cosines, torch.arange(len(files))).backward()
        optimizer.step()
    save_model(model, str(folder / "open_clip_model.safetensors"))
    return name


def test_the_tutorial_leads_to_a_champion_that_classifies(tmp_path, database):
    page = PAGE.read_text(encoding="utf-8").replace(Settings().model.name, write_base_model(tmp_path / "model"))
    commands, (program,) = (re.findall(rf"```{language}\n(.*?)```", page, re.S) for language in ("sh", "python"))
    write_data(tmp_path)
    (tmp_path / "classify.py").write_text(program)

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = subprocess.run(
        ["bash", "-ec", "".join(commands)], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )

    assert shell.returncode == 0, shell.stdout + shell.stderr
    registry = MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")
    assert int(registry.get_model_version_by_alias("my_model", "champion").version) == 2
    answers = re.findall(r"test/(\w+)/\d+\.png is (\w+)", shell.stdout)
    assert len(answers) == 40
    assert sum(truth == label for truth, label in answers) >= 36
