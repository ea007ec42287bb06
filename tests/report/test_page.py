import base64
import html
import io
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import clipsieve
import toy
from clipsieve.report.terms import REASONS, score_meaning

MARKUP = '</p></svg><script>alert("x")</script> " onload="x {{ 7 * 7 }} & $x$'


class Page(HTMLParser):
    def __init__(self, settings):
        super().__init__()
        self.result = clipsieve.run(settings, until="report")
        self.source = (self.result["report"].path / "log" / "report.html").read_text(encoding="utf-8")
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]

    def pictures(self):
        return [base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) for url in self.values("src")]


def with_patient_name(image):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x010E] = "PATIENT-NAME"
    Image.open(io.BytesIO(image)).save(file, "JPEG", exif=exif, comment="PATIENT-NAME", quality=95)
    return file.getvalue()


@pytest.fixture(scope="module")
def full_run(tmp_path_factory, tiny_siglip):
    """Every stage on. The pool has two duplicates, a copy of a test image and an unreadable image."""
    folder = tmp_path_factory.mktemp("full")
    pairs = [(uid, with_patient_name(image), f"{text} {MARKUP}") for uid, image, text in toy.colour_pairs(60)]
    pairs += [(f"copy{number}", *pairs[number][1:]) for number in range(2)]
    pairs += [("leak", toy.colour_image("red", 10_000), "a leaked patch"), ("broken", b"no image", "a broken patch")]
    return {
        "workdir": str(folder / "work"),
        "model.name": tiny_siglip,
        "pool.path": toy.write_shards(folder / "pool", pairs),
        "target.path": toy.write_shards(folder / "target", toy.colour_pairs(24, first=1000)),
        "evaluate.path": toy.write_benchmark(folder / "colours"),
        "hygiene.captions": False,
        "select.method": "random",
        "select.fraction": 0.3,
        "train.scope": "heads",
        "train.steps": 3,
        "synthesize.pairs": 4,
        "synthesize.decoder": "nearest",
        "tracking.enabled": False,
    }


@pytest.fixture(scope="module")
def page(full_run):
    return Page(full_run)


@pytest.fixture
def stored(stored_run):
    return stored_run | {"select.method": "random", "report.results": False}


def test_a_full_run_has_every_section(page):
    sections = {"results", "fates", "map", "scores", "groups", "galleries", "diversity", "prototypes", "terms"}
    assert sections <= set(page.values("id"))
    assert "log/report.html" in page.result["report"].summary["headline"]


def test_every_pair_is_accounted_for(page):
    assert "Pool 64 pairs read" in page.text
    for fate in ("Selected 19", "Beyond the budget 41", "Near-duplicate 2", "Copy of a test image 1"):
        assert fate in page.text
    assert re.search(r"Skipped: [a-z ]+ 1 1\.6%", page.text)


def test_dropped_pairs_are_shown_with_their_reasons(page):
    assert "Dropped from the pool: near-duplicate" in page.text
    assert re.search(r"Copy of a test image colours a leaked patch 0012 in 00002\.tar leak", page.text)


def test_results_are_those_of_the_evaluation(page):
    scores = page.result["evaluate"].summary["benchmarks"]["colours"]
    assert re.search(rf"colours \w+ {scores['base']:.1f} {scores['adapted']:.1f} ", page.text)


def test_the_page_loads_nothing_and_captions_stay_text(page):
    assert not {"script", "link", "iframe", "a"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on") or name.endswith("href")]
    assert all(url.startswith("data:image/jpeg;") for url in page.values("src"))
    assert "url(" not in page.source
    assert MARKUP in page.text
    assert any(title.endswith(MARKUP) for title in page.values("title"))


def test_pictures_carry_no_header_fields(page):
    assert len(page.pictures()) == page.result["report"].summary["pictures"] > 40
    assert not any(b"PATIENT-NAME" in picture for picture in page.pictures())


def test_pictures_can_be_left_out_and_nothing_else_reruns(full_run, page):
    without = Page(full_run | {"report.pictures": False})
    assert "base64" not in without.source
    assert without.text.partition("UTC")[2] == page.text.partition("UTC")[2]
    assert [stage for stage, result in without.result.items() if not result.cached] == ["report"]


def test_without_benchmarks_the_page_shows_the_training_alone(full_run):
    page = Page(full_run | {"evaluate.path": None, "synthesize.pairs": 0})
    assert "changed the text head, in 3 steps" in page.text and "The model was not evaluated" in page.text
    assert "Zero-shot" not in page.text


def test_the_page_names_what_it_is_about(full_run, page):
    for name, key in (("Pool", "pool.path"), ("Target", "target.path"), ("Base model", "model.name")):
        assert f"{name}{full_run[key]}" in page.text
    assert re.search(r"Date\d{4}-\d\d-\d\d", page.text)
    assert f"artifacts/train/{page.result['train'].path.name} in the workdir" in page.text
    assert "not evaluated" not in page.text


def test_the_page_names_the_model_version_once_there_is_one_and_registers_none(image_run, database):
    settings = image_run | {"tracking.enabled": True, "train.scope": "both_heads", "train.steps": 2}
    alone = Page(settings)
    assert "publish" not in alone.result and "Not registered" in alone.text
    assert not clipsieve.run(settings)["report"].cached
    assert "models:/clipsieve/1" in (again := Page(settings)).text and again.result["report"].cached
    (uploaded,) = Path(database).parent.glob("mlflow/**/report/report.html")
    assert "models:/clipsieve/1" in uploaded.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("data", "pairs", "credit"),
    [
        ("pool", "of the whole clean pool", "These results are not the subset's"),
        ("target", "of the target", "These results are not the subset's"),
        ("subset", "19 of the subset", "The subset was only a part"),
    ],
)
def test_the_subset_gets_no_more_credit_than_is_due(full_run, data, pairs, credit):
    page = Page(full_run | {"train.data": data, "train.scope": "both_heads", "synthesize.pairs": 0})
    assert pairs in page.text and credit in page.text


def test_each_phase_is_told_with_its_own_pairs(full_run):
    page = Page(full_run | {"train.scope": "auto", "synthesize.pairs": 0})
    phases = page.result["train"].summary["phases"]
    assert list(phases) == ["text head", "image blocks"]
    for learns, phase in phases.items():
        told = f"the {learns}, in {phase['steps']} steps on {phase['pairs']} pairs: {phase['sources']['subset']} of the"
        assert told in page.text
    assert "The subset was only a part" in page.text


def test_every_card_gives_its_pairs_origin_uid_and_fate(full_run, page):
    pairs = {pair["uid"]: pair for pair in clipsieve.pairs(full_run).to_pylist()}
    galleries = re.search('id="galleries".*?</section>', page.source, re.DOTALL)[0]
    cards = re.findall(r'"key \w+">(.*?)<.*?"origin">(.*?)<.*?<code>(\w+)', galleries, re.DOTALL)
    assert len(cards) == galleries.count("<figure") > 30
    for fate, origin, uid in cards:
        assert html.unescape(fate) == REASONS[pairs[uid]["reason"]].label
        assert origin == pairs[uid]["origin"].replace(full_run["pool.path"] + "/", "")
    assert "The first picks 16 of 19" in page.text and "The rest have the fate “selected”" in page.text


def test_every_reason_and_every_score_is_explained():
    from clipsieve.selection import pair_table
    from clipsieve.selection.selectors import SELECTORS

    assert set(pair_table.REASONS) - {"kept"} <= set(REASONS)
    assert all(score_meaning(selector.column) for selector in SELECTORS.values() if selector.column)


def test_mlflow_gets_the_whole_page_only_when_asked(stored, database):
    for share in (False, True, False):
        page = Page(stored | {"tracking.enabled": True, "tracking.share_examples": share})
        (uploaded,) = Path(database).parent.glob("mlflow/**/report/report.html")
        assert (uploaded.read_text(encoding="utf-8") == page.source) == share


def test_the_copy_without_examples_keeps_the_figures(page):
    copy = (page.result["report"].path / "log/without_examples/report.html").read_text(encoding="utf-8")
    sections = set(re.findall(r' id="(\w+)"', copy))
    assert sections == {"results", "fates", "map", "scores", "groups", "diversity", "terms"}
    assert re.findall("<svg.*?</svg>", copy, re.DOTALL) == re.findall("<svg.*?</svg>", page.source, re.DOTALL)
    assert not re.search(r"<img|base64|patch|alert|\d\.tar|leak", copy)


def test_the_contact_sheet_shows_each_prototype_beside_its_nearest_real_images(page):
    from clipsieve.synthesis.output import read_pairs

    pairs = read_pairs(page.result["synthesize"].path).to_pylist()
    articles = re.findall("<article>.*?</article>", page.source, re.DOTALL)
    shown = [re.findall(r'<img [^>]*title="(\w+)"', article) for article in articles]
    assert sorted(shown) == sorted([pair["uid"], *pair["nearest_uids"]] for pair in pairs)


def test_the_limit_of_the_contact_sheet_never_hides_a_flagged_pair(full_run, page, monkeypatch):
    from clipsieve.report import galleries

    pairs = galleries.read_pairs(page.result["synthesize"].path).to_pylist()
    flagged = [pair | {"synthetic": True, "missed": row == 2, "copy": row == 3} for row, pair in enumerate(pairs)]
    monkeypatch.setattr(galleries, "read_pairs", lambda *_: pa.Table.from_pylist(flagged))
    short = Page(full_run | {"report.prototypes": 2})
    assert "2 of 4" in short.text
    assert re.findall('"flag">(.*?)<', short.source) == ["copy of a real image", "missed"]
    assert short.text.count("Synthetic ·") == 2


def test_stored_embeddings_need_no_model_target_hygiene_or_training(stored):
    off = {"target.path": None, "target.embeddings": None, "hygiene.duplicates": False, "hygiene.captions": False}
    page = Page(stored | off | {"synthesize.pairs": 3, "synthesize.decoder": "nearest"})
    assert {"map", "scores", "diversity", "prototypes"} <= set(page.values("id"))
    assert not {"groups", "results"} & set(page.values("id"))
    assert "train" not in page.result
    assert not page.pictures()
    assert "nan" not in " ".join(page.values("d"))


def test_a_tiny_run_draws_no_broken_chart(stored, tmp_path):
    pool = toy.write_embeddings(tmp_path / "few", *toy.clustered_embeddings(4, seed=3))
    target = toy.write_embeddings(tmp_path / "one", *toy.clustered_embeddings(1, seed=4))
    page = Page(stored | {"pool.path": pool, "target.path": target, "select.fraction": 0.25})
    assert "1 of 4 pairs" in page.text
    assert not re.search("nan|inf", " ".join(page.values("d")))


def test_the_page_does_not_grow_with_the_pool(stored, tmp_path):
    sizes = []
    for count in (400, 4000):
        pool = toy.write_embeddings(tmp_path / str(count), *toy.clustered_embeddings(count, 1), per_shard=1000)
        sizes.append(len(Page(stored | {"pool.path": pool, "select.fraction": 0.5, "report.sample": 100}).source))
    assert sizes[1] < 1.02 * sizes[0]


def test_a_subset_chosen_for_the_target_is_shown_to_cover_it_better_than_chance(stored):
    page = Page(stored | {"select.method": "normsim"})
    subset, chance = map(float, re.findall(r"median (\d\.\d+)", page.text))
    assert subset > chance
    outside = re.search(r"of its own images 0\.0% ?([\d.]+)% ?([\d.]+)%", page.text)
    assert float(outside[1]) < 20 < 50 < float(outside[2])  # five of the pool's eight topics are not the target's


def test_kl_is_the_same_from_the_scores_or_worked_out(stored):
    def bounds(page):
        return np.array(re.findall(r"(\d+\.\d\d) to (\d+\.\d\d)", page.text), float)

    worked_out, from_scores = bounds(Page(stored)), bounds(Page(stored | {"score.methods": ["kl"]}))
    assert worked_out.shape == (10, 2)
    np.testing.assert_allclose(worked_out, from_scores, atol=0.011)


def test_settings_that_the_page_does_not_use_rerun_nothing(stored):
    Page(stored)
    assert Page(stored | {"report.pictures": False, "report.prototypes": 1}).result["report"].cached
    assert not Page(stored | {"report.sample": 100}).result["report"].cached
