from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from clipsieve.methods.kmeans import fit_centres, nearest_centre
from clipsieve.methods.prototypes import best_aligned, choose_cells, find_prototypes, match_clusters


def around(labels, noise, seed, width=64):
    random = torch.Generator().manual_seed(seed)
    centres = torch.randn(int(labels.max()) + 1, width, generator=random)
    return F.normalize(centres[labels] + noise * torch.randn(len(labels), width, generator=random))


def prototypes_of(image, text, count, block=97):
    def read(rows):
        return zip(image[rows].split(block), text[rows].split(block), strict=True)

    return find_prototypes(read, np.random.default_rng(0).permutation(len(image)), count)


@pytest.mark.parametrize(("count", "seed"), [(5, 0), (30, 1), (100, 2)])
def test_planted_clusters_with_permuted_labels_are_recovered_exactly(count, seed):
    random = np.random.default_rng(seed)
    image_labels = np.repeat(np.arange(count), random.integers(8, 40, count))
    mismatched = np.arange(len(image_labels)) % 10 == 0
    text_labels = random.permutation(count)[(image_labels + mismatched) % count]
    image, text = around(image_labels, 0.5, seed), around(text_labels, 0.5, seed + 10)

    found = prototypes_of(image, text, count)

    assert found.matched == count
    assert sorted(image_labels[found.pair_rows]) == list(range(count))
    for number, members in enumerate(found.members):
        planted = np.flatnonzero((image_labels == image_labels[members[0]]) & ~mismatched)
        assert sorted(members) == list(planted)
        means = image[planted].mean(0), text[planted].mean(0)
        torch.testing.assert_close((found.image[number], found.text[number]), means)
        to_image, to_text = F.cosine_similarity(image, means[0]), F.cosine_similarity(text, means[1])
        assert found.caption_rows[number] == planted[to_text[planted].argmax()]
        assert found.pair_rows[number] == planted[(to_image + to_text)[planted].argmax()]


@given(st.lists(st.integers(0, 9), min_size=16, max_size=16))
def test_the_matching_shares_as_many_pairs_as_the_best_permutation(counts):
    shared = np.array(counts).reshape(4, 4)
    matches = match_clusters(shared)
    assert max(matches.sum(0).max(), matches.sum(1).max()) <= 1
    assert shared[matches].sum() == max(shared[range(4), order].sum() for order in permutations(range(4)))


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 30), st.integers(1, 12))
def test_there_are_always_as_many_prototypes_as_asked_for(images, texts, extra, count):
    """However few of the images and captions are distinct."""
    random = np.random.default_rng(extra)
    image, text = (around(random.integers(kinds, size=count + extra), 0, kinds) for kinds in (images, texts))
    found = prototypes_of(image, text, count)
    assert len(found.members) == len(set(found.pair_rows)) == count
    assert all(row in members for row, members in zip(found.caption_rows, found.members, strict=True))
    assert len(np.unique(np.concatenate(found.members))) == sum(map(len, found.members))
    assert found.image.isfinite().all() and found.text.isfinite().all()


def test_an_unmatched_image_cluster_keeps_its_own_caption():
    image_labels, text_labels = np.repeat([0, 0, 1, 1, 2], 4), np.array([0] * 5 + [1] * 3 + [1] * 8 + [0] * 2 + [1] * 2)
    cells, matched = choose_cells(image_labels, text_labels, 3)
    assert matched == 2
    assert [(set(image_labels[it]), set(text_labels[it])) for it in cells] == [({1}, {1}), ({0}, {0}), ({2}, {0})]


def test_the_filter_drops_the_lowest_cosines_but_leaves_enough():
    cosines = np.array([0.3, 0.1, 0.5, 0.2, 0.4])
    assert best_aligned(cosines, np.zeros(5, int), 0.4, at_least=2).tolist() == [True, False, True, False, True]
    assert best_aligned(cosines, np.zeros(5, int), 0.4, at_least=4).tolist() == [True, False, True, True, True]


def test_each_centre_is_the_mean_of_the_vectors_nearest_it():
    vectors = around(np.arange(600) % 12, 1.5, seed=0)
    centres = fit_centres(vectors, 12)
    labels = nearest_centre(vectors, centres)
    assert labels.equal((vectors[:, None] - centres).norm(dim=2).argmin(1))
    torch.testing.assert_close(centres, torch.stack([vectors[labels == it].mean(0) for it in range(12)]))
