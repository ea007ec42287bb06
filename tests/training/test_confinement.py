"""What is kept of the image blocks' change."""

import pytest
import torch
import torch.nn.functional as F
from open_clip.transformer import ResidualAttentionBlock
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import nn

from clipsieve.training import confinement
from clipsieve.training.confinement import confine, input_moments


def kept_of(model, changes, domain, far):
    moments = [input_moments(lambda: [model(piece) for piece in inputs.split(7)]) for inputs in (domain, far)]  # noqa: B023
    kept = [change.clone() for change in changes]
    confine(dict(zip(model.parameters(), kept, strict=True)), *moments)
    return kept


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_least_squares_fit_to_the_change_on_the_domain_and_to_none_elsewhere(seed, bias, monkeypatch):
    monkeypatch.setattr(confinement, "RIDGE", 0)
    torch.manual_seed(seed)
    layer, domain, far = nn.Linear(5, 3, bias), torch.randn(40, 5) + 1, torch.randn(40, 5) * torch.rand(5)
    changes = [torch.randn_like(parameter) for parameter in layer.parameters()]
    inputs = F.pad(torch.cat([domain, far]), (0, int(bias)), value=1.0)
    wanted = torch.cat([F.linear(domain, *changes), torch.zeros(40, 3)])
    fitted = torch.linalg.lstsq(inputs, wanted).solution.T
    torch.testing.assert_close(torch.column_stack(kept_of(layer, changes, domain, far)), fitted, atol=1e-4, rtol=1e-4)


def test_the_domain_keeps_its_own_directions_and_a_norm_moves_half_way():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.LayerNorm(2))
    tokens, own = torch.randn(50, 9, 4), torch.tensor([1.0, 1, 0, 0])
    changes = [torch.ones_like(parameter) for parameter in model.parameters()]
    linear, *norm = kept_of(model, changes, tokens * own, tokens * (1 - own))
    torch.testing.assert_close(linear, own.expand(2, 4), atol=0.05, rtol=0)
    assert torch.cat(norm).tolist() == [0.5] * 4


@pytest.mark.parametrize("kind", [ResidualAttentionBlock, EvaBlock, Block])
def test_every_matrix_of_a_block_is_confined_however_the_block_applies_it(kind):
    torch.manual_seed(0)
    block, tokens = kind(8, 2), torch.randn(50, 9, 8)
    changes = [torch.ones_like(parameter) for parameter in block.parameters()]
    matrices = [kept for kept in kept_of(block, changes, tokens, tokens.abs()) if kept.ndim == 2]
    assert [bool((kept == confinement.SHARED).all()) for kept in matrices] == [False] * 4
