"""Clustering speed against the setting of PDS's authors, and the synthesize stage's memory as the pool grows.

    python perf/kmeans.py speed     about 5 minutes, nearly all of them scikit-learn's
    python perf/kmeans.py memory    about 3 minutes and 8 GB of temporary files

Both run on one thread and report CPU time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_info, threadpool_limits
from torch import Tensor

from clipsieve.methods.kmeans import fit_centres, nearest_centre, sample_size

PAIRS, WIDTH, CLUSTERS = 116_000, 768, 300
TOPICS, PAIRS_PER_SHARD = 2000, 29_000


def embeddings(count: int, seed: int) -> Tensor:
    """Unit vectors shaped like CLIP's: a shared offset, a falling spectrum, and overlapping topics of unequal size."""
    fixed, random = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
    spectrum = F.normalize(torch.arange(1, WIDTH + 1) ** -0.4, dim=0)
    offset = F.normalize(torch.randn(WIDTH, generator=fixed), dim=0)
    centres = 1.3 * offset + 0.8 * spectrum * torch.randn(TOPICS, WIDTH, generator=fixed)
    topics = torch.multinomial(torch.arange(1, TOPICS + 1) ** -0.7, count, replacement=True, generator=random)
    return F.normalize(centres[topics] + spectrum * torch.randn(count, WIDTH, generator=random))


def ours(vectors: Tensor) -> tuple[Tensor, Tensor]:
    centres = fit_centres(vectors[: sample_size(CLUSTERS)], CLUSTERS)
    return centres, nearest_centre(vectors, centres)


def authors(vectors: Tensor) -> tuple[Tensor, Tensor]:
    from sklearn.cluster import MiniBatchKMeans

    fitted = MiniBatchKMeans(CLUSTERS, batch_size=10_000, n_init=20, random_state=0).fit(vectors.numpy())
    return torch.from_numpy(fitted.cluster_centers_), torch.from_numpy(fitted.labels_).long()


def speed() -> None:
    import sklearn.cluster  # noqa: F401  (loads its thread pools, so that they are limited too)

    vectors, results = embeddings(PAIRS, seed=0), []
    libraries = [library for library in threadpool_info() if "architecture" in library]
    print("BLAS kernels:", {library["version"]: library["architecture"] for library in libraries})
    for name, cluster in (("clipsieve", ours), ("MiniBatchKMeans", authors)):
        with threadpool_limits(1):
            started = time.process_time()
            centres, labels = cluster(vectors)
            seconds = time.process_time() - started
        inertia = float((vectors - centres[labels]).square().sum(dtype=torch.float64))
        results.append((seconds, inertia))
        print(f"{name:16} {seconds:7.1f} s   inertia {inertia:,.0f}", flush=True)
    (our_seconds, our_inertia), (seconds, inertia) = results
    print(f"{seconds / our_seconds:.1f} times as fast, inertia {our_inertia / inertia - 1:+.2%}")


def write_pool(folder: Path, pairs: int) -> None:
    folder.mkdir(exist_ok=True)
    for shard in range(len(list(folder.glob("*.npz"))), pairs // PAIRS_PER_SHARD):
        image = embeddings(PAIRS_PER_SHARD, seed=shard)
        text = F.normalize(image + 0.02 * torch.randn_like(image))
        uids = [f"{shard:016x}{row:016x}" for row in range(PAIRS_PER_SHARD)]
        pq.write_table(pa.table({"uid": uids, "text": uids}), folder / f"{shard}.parquet")
        np.savez(folder / f"{shard}.npz", clip_img=image.half().numpy(), clip_txt=text.half().numpy())


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["pool.path=pool", "pool.embeddings=clip", "model.logit_scale=100", "tracking.enabled=false"]
        settings += ["hygiene.duplicates=false", "hygiene.captions=false"]
        settings += [f"synthesize.pairs={CLUSTERS}", "synthesize.decoder=nearest"]
        for pairs in (PAIRS, 10 * PAIRS):
            write_pool(Path(folder) / "pool", pairs)
            for stage in ("embed", "synthesize"):
                command = [sys.executable, "-m", "clipsieve", "stage", stage]
                command += [f"--set={setting}" for setting in settings]
                environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
                _, status, used = os.wait4(process.pid, 0)
                if status:
                    sys.exit(f"{stage} failed")
            seconds = used.ru_utime + used.ru_stime
            print(f"{pairs:>9,} pairs: synthesize took {seconds:.0f} s, peak {used.ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory"))
    torch.set_num_threads(1)
    {"speed": speed, "memory": memory}[parser.parse_args().what]()
