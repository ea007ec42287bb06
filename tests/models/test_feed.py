"""The quick ways to a model's inputs give those of the slow, obvious way."""

import gc
import io
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import toy
from clipsieve.errors import ServiceError
from clipsieve.features.embedding import encode_images
from clipsieve.io.images import UnreadableImage
from clipsieve.io.prefetch import opening_ahead
from clipsieve.io.workers import Workers
from clipsieve.models.encoder import Encoder
from clipsieve.models.feed import CHUNK_BYTES, Feed
from clipsieve.models.inputs import ModelInputs, thumbnail
from clipsieve.models.split import load_split
from clipsieve.readers.pairs import Pair, Skipped
from clipsieve.store.in_use import alone_in, in_use

CPU = torch.device("cpu")
FILES = [image for _, image, _ in toy.colour_pairs(75)]


def folder_of(name):
    return Path(name.removeprefix("local-dir:"))


@pytest.fixture(scope="module", params=[0, 2], ids=["threads", "processes"])
def encoder(request, tiny_clip):
    encoder = Encoder(folder_of(tiny_clip), batch_size=5)
    encoder.feed = Feed(encoder.inputs, CPU, processes=request.param)
    return encoder


@pytest.mark.parametrize("size", [32, [24, 40]], ids=["square", "wide"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_the_quick_resize_is_within_a_grey_level_of_pillows(tiny_clip, mode, interpolation, size):
    model = load_split(folder_of(tiny_clip))
    model.backbone.visual.preprocess_cfg |= {"size": size, "resize_mode": mode, "interpolation": interpolation}
    exact, quick = ModelInputs(model), ModelInputs(model, torch.bfloat16)
    random = np.random.default_rng(0)
    for shape in [(32, 32), (24, 40), (1, 1), (3, 200), (200, 3), *random.integers(5, 400, (8, 2))]:
        Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)).save(file := io.BytesIO(), "BMP")
        errors = np.abs(exact.picture(file.getvalue()).astype(int) - quick.picture(file.getvalue()))
        assert errors.mean() < 1, shape
        # Pillow 13 squashes a tall picture's height first, and so clips the overshoot at sharp edges elsewhere.
        assert errors.max() <= 2 or mode == "squash", shape


def item_of(kind, row):
    if kind == "skipped":
        return Skipped(str(row), "no caption")
    return Pair(str(row), "a caption", FILES[row][:60] if kind == "damaged" else FILES[row], "")


@given(st.lists(st.sampled_from(["pair"] * 4 + ["damaged", "skipped"]), max_size=len(FILES)))
def test_pairs_keep_their_order_and_features_among_unreadable_ones(encoder, kinds):
    items = [item_of(kind, row) for row, kind in enumerate(kinds)]
    counted, skipped = [], []
    pairs, features, thumbnails = encode_images(items, encoder, counted.append, skipped.append)

    rows = [row for row, kind in enumerate(kinds) if kind == "pair"]
    pictures = [encoder.inputs.picture(FILES[row]) for row in rows]
    assert [pair["uid"] for pair in pairs] == list(map(str, rows))
    assert torch.equal(features, encoder.pictures(pictures))
    assert np.array_equal(thumbnails, [thumbnail(picture) for picture in pictures])
    reasons = {"skipped": "no caption", "damaged": "unreadable image"}
    assert skipped == [Skipped(str(row), reasons[kind]) for row, kind in enumerate(kinds) if kind != "pair"]
    assert sum(counted) == len(kinds)


@pytest.mark.parametrize("count", [1, 75])
def test_a_training_batch_has_its_rows_in_order(encoder, count):
    rows = np.random.default_rng(0).permutation(len(FILES))[:count]
    batch = encoder.feed.batch(lambda some: [FILES[row] for row in some], rows)
    assert np.array_equal(batch, [encoder.inputs.picture(FILES[row]) for row in rows])


def test_an_unreadable_file_that_cannot_be_skipped_is_an_error(encoder):
    with pytest.raises(UnreadableImage):
        encoder.image_files([FILES[0], b"text"])
    with pytest.raises(UnreadableImage):
        encoder.feed.batch(lambda some: [b"text"] * len(some), np.arange(3))


def test_large_files_are_handed_over_a_few_at_a_time(encoder):
    assert list(encoder.feed.map_chunks(len, [CHUNK_BYTES // 2] * 5, size_of=int)) == [2, 2, 1]


def test_cut_captions_are_those_with_too_many_tokens(encoder):
    captions = [f"{'cell ' * (number % 20)}{number}" for number in range(300)]
    tokens, cuts = encoder.feed.tokens_and_cuts(captions)
    assert torch.equal(tokens, encoder.inputs.tokens(captions))
    assert cuts.tolist() == [len(encoder.inputs._tokenizer.encode(caption)) > 14 for caption in captions]


def test_a_caption_is_tokenised_again_only_if_it_fills_its_row(tiny_clip, monkeypatch):
    encoder, seen, captions = Encoder(folder_of(tiny_clip)), [], ["short", "long " * 20]
    tokenize = encoder.inputs._tokenize
    monkeypatch.setattr(encoder.inputs, "_tokenize", lambda some, size: seen.extend(some) or tokenize(some, size))
    encoder.captions(captions)
    assert encoder.is_cut(captions).tolist() == [False, True]
    assert [seen.count(caption) for caption in captions] == [1, 2]


def test_the_next_shard_is_opened_meanwhile_and_its_fault_waits_for_its_turn():
    opened = {name: threading.Event() for name in "abcde"}

    def read(name):
        opened[name].set()
        if name == "e":
            raise OSError(name)
        yield from name * (name != "b") * 2

    with opening_ahead(read, "abcde") as items_of:
        first = items_of("a")
        assert opened["b"].wait(30) and not opened["c"].is_set()
        assert [*first, *items_of("b"), *items_of("d")] == list("aadd")  # another run has done `c`
        with pytest.raises(OSError, match="e"):
            items_of("e")


def process_id(_subject):
    return os.getpid()


def ends(process_id):
    for _ in range(300):
        try:
            if psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_workers_pass_errors_on_and_end_with_their_owner():
    workers = Workers({"a": 1}, 1)
    with pytest.raises(KeyError):
        workers.call(dict.pop, "b")
    assert workers.call(dict.get, "a") == 1
    worker = workers.call(process_id)
    assert os.getpgid(worker) != os.getpgrp()
    del workers
    gc.collect()
    assert ends(worker)


def test_workers_do_not_keep_the_workdir_locked(tmp_path):
    with in_use(tmp_path):
        workers = Workers(None, 1)
    with alone_in(tmp_path):
        assert workers.call(process_id) != os.getpid()


def test_a_killed_worker_is_an_error_and_no_hang():
    workers = Workers(None, 2)
    os.kill(worker := workers.call(process_id), signal.SIGKILL)
    assert ends(worker)
    with pytest.raises(ServiceError, match="was killed"):
        for _ in range(1000):  # until the pool has noticed
            workers.call(process_id)


def test_workers_do_not_outlive_a_killed_run():
    program = """
import multiprocessing, os
from clipsieve.io.workers import Workers
workers = Workers(None, 3)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    children = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).stdout.split()
    assert len(children) == 3
    assert all(ends(int(child)) for child in children)
