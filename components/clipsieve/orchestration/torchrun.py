"""torchrun in one of several pods: `python -m clipsieve.orchestration.torchrun FILE NODE TORCHRUN_ARGUMENT...`

Pods cannot look up each other's names, so node 0 writes its address to FILE, on the shared volume.
"""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from clipsieve.store.artifacts import write_whole

SECONDS_TO_MEET = 1800  # then the pods give their GPUs back, and are retried


def launcher(file: Any, node: Any, nodes: int, gpus: int) -> list[Any]:
    """What goes between `python` and `-m clipsieve`. The file and the node are text, or Kubeflow's placeholders."""
    return ["-m", __name__, file, node, f"--nnodes={nodes}", f"--nproc-per-node={max(1, gpus)}"]


def announce(file: Path, host: str) -> tuple[str, int]:
    with socket.socket() as spare:
        spare.bind(("localhost", 0))
        port = spare.getsockname()[1]
    write_whole(file, f"{host} {port}")
    return host, port


def find_leader(file: Path, seconds: float) -> tuple[str, int]:
    """The file can be from an earlier try, so it counts only once someone answers at that address."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            host, port = file.read_text().split()
            socket.create_connection((host, int(port)), timeout=5).close()
            return host, int(port)
        time.sleep(1)
    raise SystemExit(f"node 0 did not start within {seconds} s; see its log, and whether there is a free GPU for it")


def main(file: str, node: str, *arguments: str) -> None:
    from torch.distributed import run

    host, port = announce(Path(file), os.environ["POD_IP"]) if node == "0" else find_leader(Path(file), SECONDS_TO_MEET)
    meeting = [f"--master-addr={host}", f"--master-port={port}", f"--rdzv-conf=timeout={SECONDS_TO_MEET}"]
    run.main([f"--node-rank={node}", *meeting, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
