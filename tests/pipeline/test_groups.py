"""No patient is on two sides of any split, and no patient's id is stored."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clipsieve
import pools
import toy
from clipsieve import UserError
from clipsieve.evaluation.bootstrap import draws, interval
from clipsieve.evaluation.features import BenchmarkFeatures
from clipsieve.evaluation.predictions import Predictions
from clipsieve.features.fates import Fate
from clipsieve.features.groups import numbered, whole_groups
from clipsieve.features.subsets import read_subset
from clipsieve.io.images import decode_image
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.readers.groups import plain_id
from clipsieve.settings.load import settings_from
from clipsieve.stages.job import Job
from clipsieve.stages.phases import sources_of
from clipsieve.studies.compare.accuracy import accuracy_draws

# Four pairs a patient. Patients 0 to 9 are tested on, and the pool and the target share 25 to 39.
POOL = [(*pair, f"Marker{n // 4 + 5}") for n, pair in enumerate(toy.colour_pairs(140))]
TARGET = [(*pair, f"Marker{n // 4 + (8 if n < 8 else 23)}") for n, pair in enumerate(toy.colour_pairs(108, 1000))]
TEST = [(*pair, f"Marker{n // 4}") for n, pair in enumerate(toy.colour_pairs(40, 2000))]
PATIENT_OF = {uid: patient for uid, *_, patient in POOL + TARGET}
TESTED = {patient for *_, patient in TEST}


def table(folder, pairs, heading="Patient ID"):
    rows = [(uid, f"{uid}.png", caption, patient) for uid, _, caption, patient in pairs]
    files = {f"{uid}.png": image for uid, image, *_ in pairs}
    return pools.write_files(folder, files | {"a.csv": pools.as_csv([("uid", "image", "caption", heading), *rows])})


def shard(folder, pairs):
    members = []
    for uid, image, caption, patient in pairs:
        about = {"uid": uid, "caption": caption, "subject_id": patient}
        members += [(f"{uid}.png", image), (f"{uid}.json", json.dumps(about).encode())]
    toy.write_tar(folder / "0.tar", members)
    return folder


def parquet(folder, pairs):
    folder.mkdir()
    rows = [dict(zip(("uid", "image", "caption", "case_id"), pair, strict=True)) for pair in pairs]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return folder


def as_dicom(image, patient):
    return pools.dicom(np.asarray(decode_image(image)), "RGB", PatientID=patient)


def dicom_files(folder, pairs):
    for uid, image, caption, patient in pairs:
        about = json.dumps({"uid": uid, "caption": caption})
        pools.write_files(folder, {f"{uid}.dcm": as_dicom(image, patient), f"{uid}.json": about})
    return folder


def labelled_table(folder):
    rows = [(f"{uid}.png", caption.split()[1], patient) for uid, _, caption, patient in TEST]
    files = {f"{uid}.png": image for uid, image, *_ in TEST}
    return pools.write_files(folder, files | {"a.csv": pools.as_csv([("image", "label", "patient_id"), *rows])})


def dicom_classes(folder):
    files = {f"{caption.split()[1]}/{uid}.dcm": as_dicom(image, patient) for uid, image, caption, patient in TEST}
    return pools.write_files(folder, files)


@pytest.fixture
def study(tmp_path, tiny_siglip):
    def write(write_pairs=table, write_test=labelled_table):
        return {
            "workdir": str(tmp_path / "work"),
            "model.name": tiny_siglip,
            "pool.path": str(write_pairs(tmp_path / "pool", POOL)),
            "target.path": str(write_pairs(tmp_path / "target", TARGET)),
            "evaluate.path": str(write_test(tmp_path / "colours")),
            "hygiene.captions": False,
            "select.fraction": 0.5,
            "tracking.enabled": False,
        }

    return write


def patients(*features):
    return {PATIENT_OF[uid] for part in features for uid in part.uids.to_pylist()}


def with_fate(job, role, fate):
    features = job.features(role)
    return features.only(np.flatnonzero(job.fates(features) == fate))


def dropped(settings):
    summary = clipsieve.run(settings, until="hygiene")["hygiene"].summary
    return summary["pool"].get("test_group", 0), summary["target"].get("test_group", 0)


@pytest.mark.parametrize(
    ("write_pairs", "write_test"),
    [(table, labelled_table), (shard, labelled_table), (parquet, dicom_classes), (dicom_files, labelled_table)],
)
def test_no_patient_is_on_two_sides_of_any_split(study, write_pairs, write_test):
    settings = study(write_pairs, write_test) | {"hygiene.target_holdout": 0.25, "train.validation": 0.3}
    settings |= {"train.data": "pool"} if write_pairs in (table, parquet) else {}
    clipsieve.run(settings, until="select")
    job = Job(settings_from(settings))
    sources = sources_of(job, in_reach=job.clean_features("pool"))
    held_out = with_fate(job, "target", Fate.HELD_OUT)
    sides = [
        TESTED,
        patients(held_out),
        patients(*(part.features for part in sources.training.values())),
        *(patients(part.features) for part in sources.validation.values()),
    ]
    assert len(sides) >= 4 and all(sides)
    assert sum(map(len, sides)) == len(set().union(*sides))
    assert len(held_out) == 4 * len(sides[1]) == 24
    assert patients(with_fate(job, "pool", Fate.TEST_GROUP)) == (TESTED | sides[1]) & patients(job.features("pool"))


def test_compare_holds_out_and_resamples_patients(study, command):
    done = command(
        "compare", "--methods", "random", "--fractions", 0.3, "--seeds", 1, "--steps", 2, "--json", settings=study()
    )
    found = json.loads(done.out)
    assert found["held_out_pairs"] == 4 * found["held_out_groups"] > 0


def test_no_fraction_or_decision_lets_a_test_patient_in(study):
    Path("decisions.csv").write_text(f"uid,action\n{POOL[0][0]},keep\n")
    select = clipsieve.run(study() | {"select.fraction": 1, "select.decisions": "decisions.csv"}, until="select")[
        "select"
    ]
    chosen = {PATIENT_OF[uid] for uid in read_subset(select.path)["uid"].to_pylist()}
    assert len(chosen) == 30 and not chosen & TESTED


@pytest.mark.parametrize("write_pairs", [table, shard, parquet])
def test_no_output_holds_an_id_or_a_hash_that_another_workdir_shares(study, command, write_pairs):
    settings = study(write_pairs) | {"train.scope": "heads", "train.steps": 2}
    done = command("run", settings=settings)
    assert "shares 5 patient ids with colours" in done.err and "35 patient groups" in done.out
    assert "intervals resample patient groups: 10 of colours" in done.out
    assert "Marker" not in done.out + done.err + command("inspect", "pool", "--list").out
    for file in filter(Path.is_file, Path("work").rglob("*")):
        content = repr(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else file.read_bytes()
        assert b"marker5" not in content.lower(), file

    here, there = (clipsieve.run(settings | {"workdir": name}, until="hygiene") for name in ("work", "other"))
    assert [here[stage].path.name for stage in here] == [there[stage].path.name for stage in there]
    hashes = [{np.load(it)[0, 1] for it in Path(name).glob("artifacts/groups/*/*.npy")} for name in ("work", "other")]
    assert hashes[0] and not hashes[0] & hashes[1]


def test_ids_can_be_scoped_and_nothing_is_embedded_again(study):
    settings = study()
    assert dropped(settings) == (20, 8)
    embedded = set(Path("work/artifacts/features").iterdir())
    assert dropped(settings | {"pool.group_scope": "north"}) == (0, 8)
    assert dropped(settings | {"pool.group_scope": "north", "evaluate.group_scope": {"colours": "north"}}) == (20, 0)
    assert dropped(settings | {"target.group_column": "none"}) == (20, 0)
    assert dropped(settings | {"pool.group_column": ["caption", "Patient ID"]}) == (0, 8)
    assert dropped(settings | {"hygiene.test_groups": False}) == (0, 0)
    assert set(Path("work/artifacts/features").iterdir()) == embedded


def test_a_corrected_id_or_a_lost_secret_is_noticed(study):
    settings = study()
    dropped(settings)
    Path("work/secret").unlink()
    shutil.rmtree("work/artifacts/hygiene")
    assert dropped(settings) == (20, 8)
    Path("pool/a.csv").write_text(Path("pool/a.csv").read_text().replace("Marker5\n", "Marker500\n"))
    assert dropped(settings) == (16, 8)


def test_features_stored_without_groups_get_them(study):
    settings = study(shard)
    embed = clipsieve.run(settings, until="embed")["embed"].path
    marker = json.loads((embed / "artifact.json").read_text())
    for role in ("pool", "target"):
        (embed / f"{role}_groups.npy").unlink()
        del (
            marker["files"][f"{role}_groups.npy"],
            marker["sha256"][f"{role}_groups.npy"],
            marker["summary"][role]["groups"],
        )
    marker["parts"] = [part for part in marker["parts"] if part[0] != "groups"]
    (embed / "artifact.json").write_text(json.dumps(marker))
    shutil.rmtree("work/artifacts/groups")
    assert len(Job(settings_from(settings)).features("pool")) == 140
    assert dropped(settings) == (20, 8)


def test_the_output_says_when_there_are_no_groups(image_run, tmp_path, command):
    settings = image_run | {"evaluate.path": toy.write_benchmark(tmp_path / "colours")}
    done = command("run", "--until", "hygiene", settings=settings)
    assert "cut, no patient groups" in done.out and "no patient groups in the pool, the target, colours" in done.err
    assert "no patient groups in colours" in command("benchmarks", "score", settings=settings).out
    with pytest.raises(UserError, match=r"no pair of the pool has an id under mrn.*pool\.group_column"):
        clipsieve.run(settings | {"pool.group_column": "mrn"}, until="embed")


def test_stored_embeddings_and_folders_have_patients_too(stored_run, command):
    for file in Path(stored_run["pool.path"]).glob("*.parquet"):
        rows = pq.read_table(file)
        pq.write_table(rows.append_column("lesion_id", pa.array(np.arange(len(rows)) % 7 * 1.0)), file)
    assert clipsieve.run(stored_run, until="embed")["embed"].summary["pool"]["groups"] == 7
    pools.write_files(
        "scans", {f"patient0{n // 2}/{n}.{it}": TEST[n][1 + (it == "txt")] for n in range(6) for it in ("png", "txt")}
    )
    assert json.loads(command("inspect", "scans", "--json").out)["groups"] == 3


def test_a_target_of_one_patient_is_trained_on_and_never_split(study, tmp_path):
    settings = study() | {"train.data": "subset"}
    table(tmp_path / "target", [(*pair[:3], "Marker99") for pair in TARGET])
    clipsieve.run(settings, until="select")
    assert "domain" not in sources_of(Job(settings_from(settings))).validation
    with pytest.raises(UserError, match="one patient id"):
        clipsieve.run(settings | {"hygiene.target_holdout": 0.3}, until="hygiene")


@pytest.mark.parametrize("suffix", ["png", "dcm"])
def test_predictions_on_dicom_cannot_be_compared_with_those_of_the_first_decoder(tiny_siglip, suffix):
    images = [image if suffix == "png" else as_dicom(image, "") for _, image, *_ in TEST[:2]]
    pools.write_files("scans", {f"{name}/0.{suffix}": image for name, image in zip("ab", images, strict=True)})
    job = Job(settings_from({"workdir": "work", "model.name": tiny_siglip, "evaluate.path": "scans"}))
    (benchmark,) = named_benchmarks(job.settings)
    model = BenchmarkFeatures(job.store, job.settings.embed, job.model_folder())
    (identity,) = {model.predict_all([benchmark], heads)["scans"].identity for heads in (None, None, model.heads)}
    assert (identity == benchmark.identity(job.store.digest)) == (suffix == "png")


def test_ids_are_compared_as_people_mean_them():
    assert {plain_id(cell) for cell in ("00017", 17, 17.0, " 17.0 ")} == {"17"}
    assert {plain_id(cell) for cell in (None, float("nan"), "N/A", "Anonymized", "unknown", -1, "XXXX")} == {""}
    assert (plain_id("0"), plain_id("P01")) == ("0", "p01")


@given(st.lists(st.integers(0, 6), min_size=2, max_size=40), st.randoms(), st.floats(0, 1))
def test_whole_groups_are_held_out_whatever_they_are_called(ids, random, share):
    groups, order = np.array(ids), np.array(random.sample(range(len(ids)), len(ids)))
    rows = whole_groups(groups, order, round(share * len(ids)))
    rest = np.delete(groups, rows)
    assert len(rest) and not set(groups[rows]) & set(rest) - {0}
    assert whole_groups(numbered([groups * 5 % 7])[0], order, round(share * len(ids))).tolist() == rows.tolist()


def test_copies_of_each_patients_image_do_not_narrow_an_interval():
    hits = np.random.default_rng(0).integers(2, size=60)
    identity = hashlib.sha256().hexdigest()

    def width(drawn):
        return interval([drawn])["high"] - interval([drawn])["low"]

    def predictions(copies):
        return Predictions("a", identity, "domain", "classification", "acc1", pa.table({"rank": hits.repeat(copies)}))

    alone, patient_N = width(draws(predictions(1))), np.arange(60).repeat(4)
    assert width(draws(predictions(4))) == pytest.approx(alone / 2, rel=0.15)
    assert width(draws(predictions(4).with_patients(patient_N + 1))) == pytest.approx(alone, rel=0.15)
    assert width(accuracy_draws(hits.repeat(4)[None], patient_N)) == pytest.approx(alone, rel=0.15)
    assert predictions(4).with_patients(patient_N + 1).identity != identity
    assert predictions(1).with_patients(np.arange(1, 61)).identity == identity
    assert predictions(4).with_patients(np.ones(240)).patients is None
