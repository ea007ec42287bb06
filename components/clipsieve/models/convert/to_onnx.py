"""An open_clip model as two ONNX graphs, one for each tower, which take batches of any size."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import open_clip
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoImageProcessor

from clipsieve.models.convert import Unconvertible
from clipsieve.models.convert.agreement import Runnable, in_open_clip
from clipsieve.models.convert.preprocessing import export_preprocessing
from clipsieve.models.convert.tokenizer import export_tokenizer

IMAGE_FILE, TEXT_FILE = "vision_model.onnx", "text_model.onnx"
OPSET = 18  # the oldest that torch writes without a converter
USAGE = f"""\
from onnxruntime import InferenceSession
from transformers import AutoImageProcessor, AutoTokenizer

pixels = AutoImageProcessor.from_pretrained("THIS_FOLDER")(images, return_tensors="np").pixel_values
tokens = AutoTokenizer.from_pretrained("THIS_FOLDER")(texts, padding="max_length", truncation=True).input_ids
[image_embeds] = InferenceSession("THIS_FOLDER/{IMAGE_FILE}").run(None, {{"pixel_values": pixels}})
[text_embeds] = InferenceSession("THIS_FOLDER/{TEXT_FILE}").run(None, {{"input_ids": tokens}})
cosines = image_embeds @ text_embeds.T  # logits.json has the scale and the bias
"""


def save(model: Any, folder: Path, out: Path) -> Runnable:
    source = in_open_clip(model, folder)
    export_tokenizer(open_clip.get_tokenizer(f"local-dir:{folder}"), out, model_input_names=["input_ids"])
    export_preprocessing(model, out)
    bias = 0.0 if model.logit_bias is None else model.logit_bias.item()
    (out / "logits.json").write_text(json.dumps({"scale": model.logit_scale.exp().item(), "bias": bias}, indent=2))
    pixels, tokens = source.pixels([Image.new("RGB", (8, 8))] * 2), source.tokens(["a scan", "a"])
    _save_graph(_Tower(model, "encode_image"), pixels, "pixel_values", "image_embeds", out / IMAGE_FILE)
    _save_graph(_Tower(model, "encode_text"), tokens, "input_ids", "text_embeds", out / TEXT_FILE)

    processor, tokenizer = AutoImageProcessor.from_pretrained(out), Tokenizer.from_file(str(out / "tokenizer.json"))
    return Runnable(
        lambda images: processor(images, return_tensors="pt").pixel_values,
        lambda texts: torch.tensor([encoded.ids for encoded in tokenizer.encode_batch(texts)]),
        _in_onnxruntime(out / IMAGE_FILE),
        _in_onnxruntime(out / TEXT_FILE),
    )


class _Tower(nn.Module):
    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, batch: Tensor) -> Tensor:
        embeddings: Tensor = getattr(self.model, self.method)(batch, normalize=True)
        return embeddings


def _save_graph(tower: _Tower, sample: Tensor, input_name: str, output_name: str, file: Path) -> None:
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                tower.eval(),
                (sample,),
                input_names=[input_name],
                output_names=[output_name],
                dynamic_shapes=[{0: "batch"}],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise Unconvertible(f"torch cannot write its {file.name} ({str(error.__cause__ or error)[:200]})") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(file)  # past 2 GB, the weights go into a second file


def _in_onnxruntime(file: Path) -> Callable[[Tensor], Tensor]:
    def run(batch: Tensor) -> Tensor:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: batch.numpy()})[0])

    return run
