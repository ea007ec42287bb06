"""The CPU time of a caption as it grows, with each value of `embed.long_captions`.

python perf/caption_windows.py [SENTENCES...] [--model NAME]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import get_args

from tabulate import tabulate

from clipsieve.hardware import fast_arithmetic
from clipsieve.models.encoder import Encoder
from clipsieve.models.locate import locate_model
from clipsieve.settings.inputs import LongCaptions, Model
from clipsieve.store.artifacts import Store

CAPTIONS = 16


def report(case: int, sentences: int) -> str:
    return " ".join(
        f"Slice {place} of case {case} shows a small lesion in the left lung." for place in range(sentences)
    )


@fast_arithmetic()
def milliseconds(encoder: Encoder, sentences: int) -> float:
    started = time.process_time()
    encoder.captions([report(case, sentences) for case in range(CAPTIONS)])
    return 1000 * (time.process_time() - started) / CAPTIONS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", type=int, nargs="*", default=[1, 10, 100])
    parser.add_argument("--model", default=Model().name)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = locate_model(Model(name=arguments.model), Store(Path(scratch)))
        for way in get_args(LongCaptions):
            encoder = Encoder(folder, long_captions=way)
            encoder.captions(["loads the tokenizer"])
            rows.append([way, *(milliseconds(encoder, count) for count in arguments.sentences)])
    print(tabulate(rows, ["Sentences", *(f"{count}, ms" for count in arguments.sentences)], "pipe", ".0f"))
