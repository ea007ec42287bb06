"""The CPU time of exporting a model to each format, its check included, and of taking the transformers folder back in.

python perf/export.py [MODEL...]
"""

import argparse
import tempfile
import time
from pathlib import Path

from common import local_model, write_model
from open_clip import get_model_config

from clipsieve.models.export import FORMATS, export_model
from clipsieve.settings.inputs import Model


def convert(model: str, scratch: Path) -> None:
    name = local_model(model, scratch) if ":" in model else write_model(scratch / "model", get_model_config(model))
    for format in FORMATS:
        started = time.process_time()
        distance = export_model(Path(name.removeprefix("local-dir:")), format, scratch / format)
        size = sum(file.stat().st_size for file in (scratch / format).iterdir())
        print(
            f"{model} to {format}: {time.process_time() - started:.1f} s, {size / 1e6:,.0f} MB, "
            f"embeddings within {distance:.0e}",
            flush=True,
        )
    for when in ("first", "again"):
        started = time.process_time()
        local_model(str(scratch / "transformers"), scratch / "work")
        print(f"{model} from transformers, {when}: {time.process_time() - started:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=["ViT-S-32", Model().name], help="an architecture's name gives random weights"
    )
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            convert(model, Path(folder))
