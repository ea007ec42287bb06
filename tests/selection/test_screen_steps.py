"""The screen's classifier and its estimates, on generated captions."""

import numpy as np
import pyarrow as pa
import pytest

from clipsieve.methods.caption_words import chances, fit_weights, letter_runs, share_like, unseen_chances
from clipsieve.selection.screen import Lessons, Screen, estimate_missed

WORDS = {
    "latin": (
        ["axial", "lesion", "contrast", "hepatic", "biopsy", "nodule", "thorax", "arrow"],
        ["puppy", "beach", "running", "children", "bicycle", "green", "street", "sunset"],
    ),
    "unspaced": (["肝脏病变", "轴位增强", "肺部结节", "胸部扫描"], ["小狗奔跑", "海滩日落", "孩子骑车", "绿色街道"]),
}


def captions(near, seed, script="latin"):
    random, space = np.random.default_rng(seed), " " * (script == "latin")
    return [space.join(random.choice(WORDS[script][not flag], 4)) for flag in near]


@pytest.mark.parametrize("script", WORDS)
def test_new_captions_are_told_apart(script):
    near = np.arange(200) % 5 == 0
    weights = fit_weights(letter_runs(captions(near, 0, script)), near)
    assert np.array_equal(chances(letter_runs(captions(near, 1, script)), weights) > 0.5, near)


@pytest.mark.parametrize("kind", [False, True])
def test_examples_of_one_kind_decide_for_all(kind):
    weights = fit_weights(letter_runs(["a b", "some words"]), np.full(2, kind))
    assert chances(letter_runs(["", "others"]), weights).tolist() == [kind, kind]
    assert not len(chances(letter_runs([]), weights))


def test_no_example_vouches_for_itself():
    random = np.random.default_rng(0)
    runs, wanted = letter_runs([random.bytes(12).hex() for _ in range(200)]), random.random(200) < 0.2
    assert chances(runs, fit_weights(runs, wanted))[wanted].mean() > 0.6
    assert unseen_chances(runs, wanted, np.flatnonzero(wanted)).mean() < 0.3


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_the_share_of_captions_like_the_target(share):
    found = share_like(captions(np.arange(400) < 400 * share, 0), captions([True] * 200, 1))
    assert found == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_the_estimate_bounds_what_is_really_missed(seed):
    random, pool, size = np.random.default_rng(seed), 10_000, 800
    near, hashes = random.random(pool) < 0.2, np.arange(pool, dtype=np.uint64)
    texts = captions(near & (random.random(pool) > 0.1), seed)  # a tenth of the domain reads like the rest
    lessons = Lessons(hashes[:size], letter_runs(texts[:size]), np.where(near[:size], 1.0, -1.0))
    screen = Screen(hashes[:size], fit_weights(lessons.runs, lessons.near))
    missed = np.count_nonzero(near & ~screen.passes(pa.table({"hash": hashes, "caption": texts})))
    estimate = estimate_missed(screen, lessons, Screen(hashes[:size]), pool)
    assert missed / 2 < estimate["missed"] < 2 * missed and 100 < missed <= estimate["missed_at_most"]
    assert estimate["near"] == pytest.approx(near.sum(), rel=0.2)
