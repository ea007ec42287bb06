"""No validation pair is trained on, under any uid, encoding or caption."""

import io
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image

import clipsieve
import toy
from clipsieve.features.subsets import read_subset
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import sources_of
from clipsieve.synthesis.output import COLUMNS, write_images, write_pairs

POOL, TARGET = toy.colour_pairs(120), toy.colour_pairs(40, first=1000)


def as_jpeg(image):
    Image.open(io.BytesIO(image)).save(file := io.BytesIO(), "JPEG", quality=98, subsampling=0)
    return file.getvalue()


def disguised(pairs, mark="again"):
    """The same images under other uids, which begin with the old ones, in another format and with other captions."""
    return [(f"{uid}-{mark}", as_jpeg(image), f"{caption} {mark}") for uid, image, caption in pairs]


def origins(*parts):
    return [uid.partition("-")[0] for part in parts for uid in part.features.uids.to_pylist()]


@pytest.fixture
def job(settings, tmp_path):
    def make(pool, target, changes=None):
        values = settings | {"train.mix": None, "train.validation": 0.5, "select.fraction": 0.5} | (changes or {})
        for role, pairs in (("pool", pool), ("target", target)):
            values[f"{role}.path"] = toy.write_shards(tmp_path / role, pairs)
        clipsieve.run(values, until="synthesize" if values.get("synthesize.pairs") else "select")
        return Job(settings_from(values))

    return make


PROTOTYPES = {"train.data": "synthetic", "synthesize.pairs": 40, "synthesize.decoder": "nearest"}
NAMESAKES = [(uid, toy.colour_image("red", seed), "another") for seed, (uid, *_) in enumerate(TARGET, 5000)]


@pytest.mark.parametrize(
    ("repeats", "changes"),
    [
        (TARGET, {}),
        (NAMESAKES, {}),
        (disguised(TARGET), {}),
        (disguised(TARGET), {"train.data": "pool"}),
        (disguised(TARGET), PROTOTYPES),
    ],
)
def test_target_pairs_in_the_pool_are_not_both_trained_and_validated_on(job, repeats, changes):
    sources = sources_of(job(POOL + repeats, TARGET, changes))
    domain = origins(sources.validation["domain"])
    assert len(domain) == 20
    assert not set(domain) & set(origins(*sources.training.values()))
    if "pool" in sources.training:
        assert len(sources.training["pool"].features) == 140  # and nothing else is lost


def test_repeats_inside_the_target_are_held_out_together(job):
    target = [(f"{uid}-{copy}", image, f"{text} {copy}") for uid, image, text in TARGET for copy in range(3)]
    sources = sources_of(job(POOL, target, {"train.data": "target"}))
    domain, trained = origins(sources.validation["domain"]), origins(sources.training["target"])
    assert not set(domain) & set(trained)
    assert (len(domain), len(trained)) == (60, 60)


def test_general_pairs_have_no_repeat_in_training(job):
    pool = POOL + disguised(POOL) + disguised(POOL, "more")
    sources = sources_of(job(pool, TARGET, {"select.fraction": 0.2}))
    assert len(sources.training["subset"].features) == 72
    assert not set(origins(sources.validation["general"])) & set(origins(*sources.training.values()))


def test_members_of_generated_prototypes_are_not_validated_on(job, tmp_path, monkeypatch):
    settings = job(POOL + disguised(TARGET), TARGET, {"train.data": "synthetic", "synthesize.source": "pool"}).settings
    members = [uid for uid, *_ in POOL[:30] + disguised(TARGET[:15])]
    (out := tmp_path / "generated").mkdir()
    images = write_images(out, [toy.colour_image("red", 9000)])
    write_pairs(out, {"uid": ["drawn"], "caption": ["red"], "image": images}, [pa.array([members], COLUMNS["members"])])

    drawn = Job(settings)
    needs = drawn.needs
    monkeypatch.setattr(drawn, "needs", lambda stage: ["synthesize"] if stage == "train" else needs(stage))
    monkeypatch.setattr(drawn, "artifact", lambda stage: SimpleNamespace(path=out))
    monkeypatch.setattr(drawn, "is_on", lambda stage: stage != "hygiene")
    validation = sources_of(drawn).validation
    assert len(validation["domain"].features) == 20
    assert not set(origins(*validation.values())) & {uid.partition("-")[0] for uid in members}


def test_weights_stay_with_their_pairs_and_no_32_bit_strings_are_sorted(job, monkeypatch):
    made, sort_indices = job(POOL + TARGET, TARGET), pc.sort_indices
    subset = read_subset(made.artifact("select").path).drop_columns("weight")
    subset = subset.append_column("weight", pa.array(np.arange(1.0, 1 + len(subset))))
    monkeypatch.setattr("clipsieve.stages.phases.read_subset", lambda folder: subset)

    def refusing(table, *arguments, **options):
        types = table.schema.types if isinstance(table, pa.Table) else [table.type]
        assert pa.string() not in types, "this overflows at 2 GB of uids"
        return sort_indices(table, *arguments, **options)

    monkeypatch.setattr(pc, "sort_indices", refusing)
    part = sources_of(made).training["subset"]
    weights = dict(zip(subset["uid"].to_pylist(), subset["weight"].to_pylist(), strict=True))
    assert len(part.features) < len(subset)
    assert part.weights.tolist() == [weights[uid] for uid in origins(part)]
