import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipsieve.report.charts import Axis
from clipsieve.report.diversity import distinct_trigrams
from clipsieve.report.plots import principal_plane


@given(st.lists(st.floats(-1e9, 1e9, width=32, allow_subnormal=False), min_size=1, max_size=5))
def test_an_axis_holds_its_values_and_a_few_labels(values):
    axis = Axis.around(np.array(values))
    assert all(0 < share < 1 for share in axis.share(np.array(values)))
    assert 2 <= len(axis.round_values()) <= 6


def test_the_map_is_the_plane_of_the_first_two_singular_vectors():
    vectors = torch.randn(50, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7) + 3
    left, singular, _ = np.linalg.svd((vectors - vectors.mean(0)).numpy(), full_matrices=False)
    points, variance = principal_plane(vectors)
    np.testing.assert_allclose(points.abs(), np.abs(left * singular)[:, :2], atol=1e-3)
    assert variance == pytest.approx((singular[:2] ** 2).sum() / (singular**2).sum(), abs=1e-5)


def test_trigrams_are_counted_on_equal_numbers_whatever_the_case():
    templated, varied = ["A red patch.", "a red patch"] * 9, ["one two three four", "five six seven eight"]
    assert distinct_trigrams([templated, varied]) == [1 / 4, 1]


def test_short_and_empty_captions_count_as_one_trigram():
    assert distinct_trigrams([["", "", "lung", "liver"]]) == [3 / 4]
