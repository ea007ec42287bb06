"""CHIPS by closed forms, beside per-pair autograd and traker, on heads of ViT-B/16's size (768 × 768 each)."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import run_clipsieve, seconds_of, write_embeddings
from trak import TRAKer
from trak.modelout_functions import CLIPModelOutput

from clipsieve.hardware import best_device, fast_arithmetic
from clipsieve.methods.chips import chips_scores
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads

WIDTH, SCALE, TRAK_ROWS = 768, 100.0, 512


def features(pairs: int) -> tuple[torch.Tensor, torch.Tensor]:
    image = torch.randn(pairs, WIDTH)
    return image.to(DEVICE), (image + 12 * torch.randn(pairs, WIDTH)).to(DEVICE)


def autograd_alignments(image: torch.Tensor, text: torch.Tensor, v: Heads, pairs: int) -> torch.Tensor:
    """One forward pass for the batch, then one backward pass for each pair."""
    leaves = [tensor.clone().requires_grad_() for tensor in vars(HEADS).values()]
    x, y = Heads(*leaves).embed(image, text)
    S = leaves[2].exp() * x @ y.T
    losses = (S.logsumexp(0) + S.logsumexp(1)) / 2 - S.diagonal()
    gradients = (torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses[:pairs])
    return torch.stack(
        [sum(a.flatten() @ b.flatten() for a, b in zip(g, vars(v).values(), strict=True)) for g in gradients]
    ).cpu()


@fast_arithmetic()  # the peers get the same fast products
def beside_autograd(batch_size: int) -> None:
    batch, v = features(batch_size), HEADS.shaped(torch.randn_like(HEADS.flat()))

    def ours() -> torch.Tensor:
        return chips_scores(ContrastiveBatch(*batch, HEADS), v, batch[0][0], batch[1][0], 0.5)["alignment"].cpu()

    torch.testing.assert_close(ours()[:4], autograd_alignments(*batch, v, 4), rtol=1e-3, atol=1e-2)
    rate = 50 * batch_size / seconds_of(lambda: [ours() for _ in range(50)])
    peer = 128 / seconds_of(lambda: autograd_alignments(*batch, v, 128))
    print(f"score, batch {batch_size}: {rate:,.0f} pairs/s; per-pair autograd {peer:,.1f}; {rate / peer:,.0f} times")


class HeadsModule(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text, self.log_scale = (torch.nn.Parameter(tensor.clone()) for tensor in vars(HEADS).values())

    def forward(self, image: torch.Tensor, text: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return *Heads(self.image, self.text, self.log_scale).embed(image, text), self.log_scale.exp()


class ClipTask(CLIPModelOutput):
    def get_out_to_loss_grad(self, *arguments: object) -> torch.Tensor:
        """traker 0.3.2 returns a row here, and then fails to store it as a column."""
        return super().get_out_to_loss_grad(*arguments)[:, None]


def traker_scores(
    pool: list[tuple[torch.Tensor, torch.Tensor]], target: list[tuple[torch.Tensor, torch.Tensor]]
) -> None:
    model, pairs = HeadsModule(), sum(len(image) for image, _ in pool)
    CLIPModelOutput.image_embeddings, CLIPModelOutput.text_embeddings = HEADS.embed(
        *map(torch.cat, zip(*pool, strict=True))
    )
    CLIPModelOutput.num_computed_embeddings = pairs
    with tempfile.TemporaryDirectory() as folder:
        options = {"proj_dim": TRAK_ROWS, "use_half_precision": False, "logging_level": 40, "lambda_reg": 1e-3}
        traker = TRAKer(model, ClipTask(), pairs, folder, device=DEVICE.type, **options)
        traker.load_checkpoint(model.state_dict(), 0)
        for batch in pool:
            traker.featurize(batch, num_samples=len(batch[0]))
        traker.finalize_features()
        traker.start_scoring_checkpoint("target", model.state_dict(), 0, sum(len(batch[0]) for batch in target))
        for batch in target:
            traker.score(batch, num_samples=len(batch[0]))
        traker.finalize_scores("target")


def stored_pairs(folder: Path, prefix: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    arrays = [np.load(file) for file in sorted(folder.glob("*.npz"))]
    sides = (np.concatenate([shard[f"{prefix}_{side}"] for shard in arrays]) for side in ("img", "txt"))
    return list(zip(*(torch.from_numpy(side).float().to(DEVICE).split(256) for side in sides), strict=True))


@fast_arithmetic()
def beside_traker(folder: Path, prefix: str) -> None:
    """Our side is the two stages of the command. Neither side's start-up is counted."""
    pool, target = (stored_pairs(folder / role, prefix) for role in ("pool", "target"))
    peer, pairs = seconds_of(lambda: traker_scores(pool, target)), sum(len(image) for image, _ in pool)
    settings = {f"{role}.path": folder / role for role in ("pool", "target")}
    settings |= {"pool.embeddings": prefix, "target.embeddings": prefix, "model.logit_scale": SCALE}
    for solver in ("jl", "exact"):
        with tempfile.TemporaryDirectory() as workdir:
            solving = {"workdir": workdir, "sketch.solver": solver, "sketch.dim": TRAK_ROWS}
            stages = run_clipsieve(settings | solving, "score")[1]
        ours = stages["sketch"] + stages["score"]
        print(
            f"sketch ({solver}) and score, {pairs:,} pairs: {ours:.2f} s; traker {peer:.1f} s; {peer / ours:.0f} times"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int, nargs="*", default=[1024], help="generated, for traker")
    parser.add_argument("--features", type=Path, help="a folder with `pool` and `target` as stored embeddings")
    parser.add_argument("--prefix", default="siglip", help="of those embeddings")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    DEVICE = best_device()
    HEADS = Heads.identity(WIDTH, SCALE).to(DEVICE)
    for size in (256, 1024):
        beside_autograd(size)
    for pairs in arguments.pairs:
        with tempfile.TemporaryDirectory() as scratch:
            write_embeddings(Path(scratch, "pool"), pairs, seed=1)
            write_embeddings(Path(scratch, "target"), 64, seed=2, topics=30)
            beside_traker(Path(scratch), "made")
    if arguments.features:
        beside_traker(arguments.features.resolve(), arguments.prefix)
