"""Hygiene keeps what only looks like a fault, and still finds the real ones beside it."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import toy
from clipsieve.methods import copies
from clipsieve.selection import hygiene

WIDTH = 64


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype("f4")


def scattered(count, seed, width=WIDTH):
    return unit(np.random.default_rng(seed).normal(size=(count, width)))


def look_alikes(count, seed):
    """About 0.17 from each other, as chest radiographs are."""
    return unit(scattered(1, 0) + 0.12 * scattered(count, seed))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def write_groups(folder, **groups):
    """Each group is (images, texts). Its uids are its name and a number."""
    uids = [f"{name} {row:05}" for name, (images, _) in groups.items() for row in range(len(images))]
    return toy.write_embeddings(folder, uids, *map(np.concatenate, zip(*groups.values(), strict=True)), 10_000)


def count(found, group):
    return sum(uid.startswith(group) for uid in found)


def test_a_rare_domain_loses_its_copies_alone(stored_run, tmp_path, dropped):
    rare, tests, caption = look_alikes(60, 1), look_alikes(40, 2), scattered(1, 3)
    pool = write_groups(
        tmp_path / "p",
        other=(scattered(20_000, 4), scattered(20_000, 5)),
        rare=(rare, caption.repeat(60, 0)),
        repeat=(unit(rare[:10] + 0.03 * scattered(10, 6)), caption.repeat(10, 0)),
        leak=(unit(tests + 0.03 * scattered(40, 7)), scattered(40, 8)),
    )
    target = write_groups(tmp_path / "t", test=(tests, scattered(40, 9)))
    settings = {"pool.path": pool, "target.path": target, "hygiene.target_holdout": 0.5, "hygiene.captions": False}
    found = dropped(stored_run | settings)
    assert [count(found, group) for group in ("other", "rare", "repeat", "leak")] == [0, 0, 10, 20]


def test_a_rare_domain_of_images_is_kept(image_run, tmp_path, dropped):
    random = np.random.default_rng(0)
    scene = random.uniform(40, 200, (16, 16))
    rare = [png((scene + random.normal(0, 2, (16, 16))).repeat(2, 0).repeat(2, 1)) for _ in range(60)]
    pairs = [(f"rare {row}", image, "a scan") for row, image in enumerate(rare[:40])]
    members = [
        (f"s{row}.{kind}", content) for row in range(40, 60) for kind, content in (("png", rare[row]), ("cls", b"0"))
    ]
    benchmark = toy.write_benchmark(tmp_path / "scans")
    toy.write_tar(tmp_path / "scans" / "test" / "0.tar", members)
    pool = toy.write_shards(tmp_path / "p", pairs + toy.colour_pairs(200), per_shard=1000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clipsieve.features.copies.SAMPLE", 32)
        assert not dropped(image_run | {"pool.path": pool, "evaluate.path": benchmark, "hygiene.captions": False})


@pytest.mark.parametrize("step", [0.01, 0.05])
def test_consecutive_slices_are_kept_and_their_repeats_are_not(stored_run, tmp_path, dropped, step):
    start, direction, caption = scattered(3, 1)
    slices, texts = unit(start + step * np.arange(-30, 30)[:, None] * direction), np.tile(caption, (60, 1))
    others = scattered(300, 2), scattered(300, 3)
    pool = write_groups(tmp_path / "p", other=others, slice=(slices, texts), twin=(slices[::3], texts[::3]))
    found = dropped(stored_run | {"pool.path": pool, "target.path": None, "hygiene.captions": False})
    assert found == {f"twin {row:05}": ("duplicate", f"slice {3 * row:05}") for row in range(20)}


@pytest.mark.parametrize("step", [0.5, 2])
def test_consecutive_slices_of_images_are_kept(image_run, tmp_path, dropped, step):
    random = np.random.default_rng(0)
    scene, change = random.uniform(80, 170, (16, 16)), random.uniform(-1.7, 1.7, (16, 16))
    slices = [png((scene + step * depth * change).repeat(2, 0).repeat(2, 1)) for depth in range(-30, 30)]
    pairs = [(f"slice {row}", image, "a scan") for row, image in enumerate(slices)]
    pool = toy.write_shards(tmp_path / "p", pairs + toy.colour_pairs(60))
    assert not dropped(image_run | {"pool.path": pool, "hygiene.captions": False})


@pytest.mark.parametrize("size", [5, 40])
def test_many_altered_copies_of_one_image_are_duplicates(stored_run, tmp_path, dropped, size):
    altered = unit(scattered(1, 1) + 0.02 * scattered(size, 2)), scattered(1, 3).repeat(size, 0)
    pool = write_groups(tmp_path / "p", other=(scattered(300, 4), scattered(300, 5)), copy=altered)
    assert len(dropped(stored_run | {"pool.path": pool, "target.path": None, "hygiene.captions": False})) == size - 1


def test_flipped_and_turned_test_images_are_copies(image_run, tmp_path, dropped):
    leaks = []
    for way in Image.Transpose:
        turned = Image.open(io.BytesIO(toy.colour_image("red", 10_000))).transpose(way)
        leaks.append((way.name, png(np.asarray(turned)), "a patch"))
    pool = toy.write_shards(tmp_path / "p", toy.colour_pairs(60) + leaks)
    found = dropped(image_run | {"pool.path": pool, "evaluate.path": toy.write_benchmark(tmp_path / "colours")})
    assert found == {way.name: ("test_copy", "colours") for way in Image.Transpose}


def test_the_neighbours_by_hash_are_nearly_those_of_a_full_search():
    vectors = torch.from_numpy(np.concatenate([look_alikes(100, 1), scattered(20_000, 2)]))
    hashes = copies.SignHash(vectors)(vectors)
    bits = np.bitwise_count(hashes[:100, None] ^ hashes).sum(2)
    found = np.take_along_axis(bits, copies.neighbours(hashes[:100], hashes), 1)
    assert (found == np.sort(bits)[:, : copies.NEIGHBOURS]).mean() > 0.99


def test_caption_noise_does_not_cost_a_weak_domain_its_pairs(stored_run, tmp_path, dropped):
    strong, weak = scattered(2000, 1), unit(scattered(1, 2) + 0.8 * scattered(500, 3))
    pool = write_groups(
        tmp_path / "p",
        right=(strong[:1200], unit(strong[:1200] + 0.3 * scattered(1200, 4))),
        swapped=(strong[1200:], scattered(800, 5)),
        weak=(weak, unit(0.4 * weak + scattered(500, 6))),
    )
    found = dropped(stored_run | {"pool.path": pool, "target.path": None})
    assert count(found, "weak") < 10 and count(found, "right") < 5 and count(found, "swapped") > 700


def test_the_target_vouches_for_a_domain_that_the_sample_misses(stored_run, tmp_path, dropped, monkeypatch):
    monkeypatch.setattr(hygiene, "SAMPLE", 500)
    common, texts = scattered(8000, 1), unit(scattered(1, 2) + 0.3 * scattered(120, 3))
    pool = write_groups(
        tmp_path / "p",
        right=(common[:5600], unit(common[:5600] + 0.3 * scattered(5600, 4))),
        swapped=(common[5600:], scattered(2400, 5)),
        rare=(look_alikes(20, 6), texts[:20]),
    )
    target = write_groups(tmp_path / "t", rare=(look_alikes(100, 7), texts[20:]))
    found = dropped(stored_run | {"pool.path": pool, "target.path": target})
    assert count(found, "rare") == 0 and count(found, "swapped") > 2200


def test_real_captions_that_are_hard_to_match_survive_noise(shared_data, stored_run, dropped):
    def pairs(pool):
        files = sorted((shared_data / "features" / pool).glob("*.parquet"))
        images = np.concatenate([np.load(file.with_suffix(".npz"))["siglip_img"] for file in files])
        table = pq.read_table(files).to_pydict()
        return dict(zip(table["uid"], zip(map(bytes, images), table["text"], strict=True), strict=True))

    clean, noisy = set(pairs("pool").values()), pairs("noisy_pool")
    pool = {"pool.path": str(shared_data / "features" / "noisy_pool"), "pool.embeddings": "siglip", "target.path": None}
    mismatches = {noisy[uid] for uid, (reason, _) in dropped(stored_run | pool).items() if reason == "caption_mismatch"}
    assert len(mismatches & clean) < 50 and len(mismatches - clean) > 0.8 * len(set(noisy.values()) - clean)


def test_the_exhaustive_search_gives_the_best_variants_of_the_best_images():
    queries, images = scattered(2 * 5, 1).reshape(2, 5, -1), scattered(21 * 3, 2).reshape(21, 3, -1)
    products = np.array([[(queries[:, query] @ image.T).max() for image in images] for query in range(5)])
    best, rows = copies.most_similar(torch.from_numpy(queries), torch.from_numpy(images).split(2), 4)
    assert (rows == np.argsort(-products)[:, :4]).all()
    np.testing.assert_allclose(best, np.take_along_axis(products, rows, 1), atol=1e-6)
