"""The measurements that need a GPU, in pieces of under 10 minutes. They run offline, with random weights.

    python perf/gpu.py [PIECE...] [--tiny]

clipsieve need not be installed: perf/gpu-requirements.txt lists the packages. Each piece prints its own command, which
has more options.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
MOST_SECONDS = 590
MODEL = "ViT-B-16-SigLIP"

# A script with its arguments, and those that replace them with --tiny.
PIECES = {
    "agreement": ("gpu_agreement.py", f"--model {MODEL}", "--tiny"),
    "feed": ("feed.py", "", "--pairs 64"),
    "decode": ("gpu_decode.py", "", "--images 8"),
    "embed": ("embed.py", f"--model {MODEL} 8000 88000", f"--model {MODEL} --tiny 8 40"),
    "train": ("train.py", "--batch 4096", "--tiny"),
    "train-large": ("train.py", "--batch 32768 --side clipsieve", None),
    "train-large-peer": ("train.py", "--batch 32768 --side open_clip_train", None),
}


def run_piece(name: str, tiny: bool) -> bool:
    script, full_size, tiny_size = PIECES[name]
    if (options := tiny_size if tiny else full_size) is None:
        return True
    print(f"== {name}: python perf/{script} {options}", flush=True)
    path = os.pathsep.join(filter(None, [str(HERE.resolve().parent / "components"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    started = time.monotonic()
    with subprocess.Popen([sys.executable, HERE / script, *options.split()], env=environment, process_group=0) as piece:
        try:
            outcome = "failed" if piece.wait(MOST_SECONDS) else "done"
        except subprocess.TimeoutExpired:
            outcome = "stopped"
        finally:
            if piece.poll() is None:
                os.killpg(piece.pid, signal.SIGINT)  # as Ctrl-C would, so that its scratch files are removed
    print(f"== {name}: {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "done"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"{', '.join(PIECES)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="on any machine: shows only that the scripts run")
    arguments = parser.parse_args()
    if unknown := set(arguments.pieces) - set(PIECES):
        parser.error(f"there is no piece {min(unknown)}")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --tiny checks the scripts without one")
    finished = [run_piece(name, arguments.tiny) for name in arguments.pieces or PIECES]
    sys.exit(0 if all(finished) else 1)
