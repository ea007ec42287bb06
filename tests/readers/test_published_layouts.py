"""Label files in the layouts that data sets are published in, as pools and as benchmarks. All rows are invented."""

import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pools
import toy
from clipsieve import UserError
from clipsieve.io.tables import as_texts
from clipsieve.readers.benchmarks.benchmark import checked_examples
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.readers.groups import group_of
from clipsieve.readers.origins import Origins
from clipsieve.readers.splits import split_within
from clipsieve.settings.inputs import Source
from clipsieve.settings.load import settings_from
from clipsieve.store.artifacts import Store

IMAGES = [image for image, _ in pools.samples(6)]
LUNGS, HEART = "The lungs are clear.", "The heart is enlarged."


def write(files, images="images/{}.png", count=4):
    return pools.write_files("data", {images.format(n): IMAGES[n] for n in range(count)} | files)


def pairs(path="data", role="pool", **settings):
    """Each caption by the number of its image. Classes are given bare."""
    found, _ = pools.read(path, role, **settings)
    assert len({pair.image for pair in found}) == len(found)
    return {IMAGES.index(pair.image): pair.caption.removeprefix("an image of ") for pair in found}


def benchmarks(path, **settings):
    return named_benchmarks(settings_from({"evaluate": {"path": str(path)} | settings}))


def measured(path="data", **settings):
    (benchmark,) = benchmarks(path, **settings)
    examples = checked_examples(benchmark, "test")
    images = benchmark.test.images([example.locator for example in examples])
    said = ([*it.captions, *(benchmark.classes[label] for label in it.labels)] for it in examples)
    return benchmark.task, dict(zip(map(IMAGES.index, images), said, strict=True))


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


# Splits


@pytest.mark.parametrize("heading", ["Set Id", "Partition", "Teil"])
def test_a_split_column_is_known_by_its_values(heading):
    write({"a.csv": f"image,label,{heading}\n0,a,TRAIN\n1,b,val\n2,a,test\n3,b,Test\n"})
    assert (pairs(), pairs(role="target")) == ({0: "a"}, {1: "b"})
    assert measured() == ("classification", {2: ["a"], 3: ["b"]})
    assert measured(split="val")[1] == {1: ["b"]}
    assert len(pairs(split_column="none")) == 4


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_test_rows_at_the_end_of_a_long_table_are_noticed(suffix):
    rows = [{"image": "0.png", "caption": f"row {n}", "part": "train" if n < 1200 else "test"} for n in range(1210)]
    sparse = [{key: value for key, value in row.items() if value != "train"} for row in rows]
    write({"a.csv": pools.as_csv([rows[0], *(row.values() for row in rows)]), "a.jsonl": pools.as_jsonl(sparse)})
    pq.write_table(pa.Table.from_pylist([row | {"image": IMAGES[0]} for row in rows]), "data/a.parquet")
    settings = {"split_column": "part"} if suffix == "jsonl" else {}
    assert sum(shard.count() for shard in pools.shards(f"data/a.{suffix}", **settings)) == 1200


@pytest.mark.parametrize(("heading", "flags"), [("is_test", ("0", "1")), ("Is training image", ("True", "False"))])
def test_a_split_may_be_a_flag(heading, flags):
    write({"a.csv": f"image,text,{heading}\n0,a,{flags[0]}\n1,b,{flags[1]}\n"})
    assert pairs() == {0: "a"}


@pytest.mark.parametrize("values", [("train", "bus"), ("valid", "invalid"), ("valid", "valid"), ("test", "clinic")])
def test_one_splits_word_among_other_values_is_no_split(values):
    write({"a.csv": "image,text,kind\n0,a,{}\n1,b,{}\n".format(*values)})
    assert pairs() == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    ("heading", "values", "kept"),
    [
        ("stage", "I II evaluation IV", 4),
        ("phase", "arterial venous dev portal", 4),
        ("reason", "training evaluation pain trauma", 4),
        ("cohort", "Training_cohort Training_cohort Test_cohort Validation_cohort", 2),
        ("part", "train_fold1 train_fold2 test_fold1 test_fold2", 2),
        ("part", "development train test development", 1),
        ("is_holdout", "0 0 0 1", 3),
        ("train,test", "1,0 1,0 0,1 0,1", 2),
        ("test", "0 0 1 1", 4),
    ],
)
def test_everyday_words_are_no_splits_and_cohorts_are(heading, values, kept):
    write({"a.csv": f"image,text,{heading}\n" + "".join(f"{n},a,{it}\n" for n, it in enumerate(values.split()))})
    assert len(pairs()) == kept


def test_two_split_columns_that_differ_are_refused():
    write({"a.csv": "image,text,fold_1,fold_2\n0,a,train,test\n1,b,test,train\n"})
    with pytest.raises(UserError, match=r"`fold_1` and `fold_2`.*pool\.split_column"):
        pairs()
    assert pairs(split_column="fold_2") == {1: "b"}


def test_a_shards_json_may_call_the_split_otherwise():
    records = [json.dumps({"caption": "a", "subset": split}).encode() for split in ("train", "test")]
    toy.write_tar(
        Path("0.tar"), [("0.png", IMAGES[0]), ("0.json", records[0]), ("1.png", IMAGES[1]), ("1.json", records[1])]
    )
    assert pairs("0.tar") == {0: "a"}


@pytest.mark.parametrize(
    ("name", "beside", "split"),
    [
        ("ISIC2018_Task3_Test_GroundTruth.csv", "", "test"),
        ("mass_case_description_train_set.csv", "", "train"),
        ("SkinTestImages", "", "test"),
        ("CRC-VAL-HE-7K", "", "val"),
        ("fundus_holdout_v2.tar.gz", "", "unknown"),
        ("chest_test", "chest_train", "test"),
        ("pairs_dev.csv", "pairs_train.csv", "val"),
        *((name, "train", None) for name in ("stress_test", "test_tube", "contest.csv", "dev_boards.csv", "testis_1")),
        *((name, "", None) for name in ("012_test_tube", "3_pregnancy_test", "covid19_test_positive")),
        ("n04468005_freight_train", "", None),
        ("BraTS2021_Test_Slices", "", "test"),
        ("Task1-2_Test_Part2", "", "test"),
        ("train_test_split.csv", "", None),
    ],
)
def test_a_splits_word_within_a_name(name, beside, split):
    assert split_within(name, [beside]) == split


def test_bare_names_of_images_in_a_test_folder_are_left_out():
    files = {f"eye_{('train', 'test')[n // 2]}/site/day/{n}.png": IMAGES[n] for n in range(4)}
    write(files | {"a.csv": "id,label\n0,a\n1,b\n2,a\n3,b\n"}, count=0)
    assert pairs() == pairs("data/a.csv") == {0: "a", 1: "b"}
    assert measured()[1] == {2: ["a"], 3: ["b"]}
    with pytest.raises(UserError, match="test data"):
        pools.shards("data/eye_test", "target")


def test_a_list_of_test_images_is_heeded():
    lists = {"test_list.txt": "2.png\r\nimages/3 1\n0.png\n", "train_val_list.txt": "0.png\n1.png\n"}
    write(lists | {"a.csv": "Image Index,Finding Labels\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n"})
    assert pairs() == pairs("data/a.csv") == {0: "a", 1: "b"}
    assert measured()[1] == {2: ["a"], 3: ["b"]}
    files = {f"images/{'ab'[n % 2]}/{n // 2}.png": IMAGES[n] for n in range(4)}
    assert pairs(pools.write_files("food", files | {"meta/test.txt": "a/1\nb/0\n"})) == {0: "a", 3: "b"}


def test_a_listed_test_image_takes_its_caption_and_its_mask_along():
    files = {f"{'ab'[n % 2]}/{n}.png": IMAGES[n] for n in range(3)} | {"a/2_mask.png": IMAGES[3]}
    write(files | {"meta/test.txt": "2.png"}, count=0)
    assert pairs() == {0: "a", 1: "b"}
    write({"a/0.txt": LUNGS, "b/1.txt": HEART, "a/2.txt": LUNGS}, count=0)
    found, skipped = pools.read("data")
    assert len(found) == 2 and not [name for name, _ in skipped if name.startswith("a/")]


def test_a_table_called_test_is_measured_whole_wherever_its_images_lie():
    files = {f"{('train', 'test')[n // 2]}/{n}.png": IMAGES[n] for n in range(4)}
    write(files | {"my_test.csv": "id,label\n1,b\n2,a\n3,b\n"}, count=0)
    assert measured("data/my_test.csv")[1] == {1: ["b"], 2: ["a"], 3: ["b"]}


# Patients


def groups(path="data", **settings):
    shards = pools.shards(path, **settings)
    return [group_of(it.group, it.name, it.image, shard.source).strip() for shard in shards for it in shard.read()]


def test_patients_and_test_rows_may_stand_in_a_second_table():
    second = "dicom_id,study_id,subject_id,split\nd0,5,70,train\nd1,6,70,validate\nd2,7,71,test\nd3,8,72,test\n"
    rows = "".join(f"images/d{n}.png,{'ab'[n % 2]}\n" for n in range(4))
    write({"labels.csv": "path,label\n" + rows, "about.csv": second, "torn.csv": 'id,patient\n"a'}, "images/d{}.png")
    assert pairs("data/labels.csv") == {0: "a", 1: "b"} and groups("data/labels.csv") == ["70", "70"]
    assert groups("data/labels.csv", split_column="none", group_column="none") == [""] * 4
    (benchmark,) = benchmarks("data/labels.csv")
    assert [it.patient for it in checked_examples(benchmark, "test")] == ["71", "72"]


def test_a_second_table_serves_images_with_caption_files_too(logged):
    captions = {f"images/i{n}.txt": LUNGS for n in range(2)}
    write(captions | {"about.csv": "isic_id,lesion_id,set\ni0,L0,train\ni1,L1,test\n"}, "images/i{}.png", 2)
    assert groups() == ["l0"] and "about.csv, with image: 'isic_id'; split: 'set'; group: 'lesion_id'" in logged.text


def test_second_tables_tell_nothing_by_bare_numbers_or_where_they_disagree():
    write({"a.csv": "image,text\n0,a\n1,b\n2,c\n", "visits.csv": "id,patient_id,split\n0,7,test\n"})
    write({"b.csv": "image,mrn,split\n1.png,8,test\n2.png,9,\n", "c.csv": "image,mrn,split\n1.png,5,train\n"})
    assert groups("data/a.csv") == ["", "", "9"]


@pytest.mark.parametrize(
    ("heading", "cells", "found"),
    [
        *((name, "78", ["7", "8"]) for name in ("deid_patient_id", "Patient Num", "subj_id", "empi_anon", "patient")),
        *((name, "78", ["", ""]) for name in ("patient_age", "num_patients", "subject", "patient_idea")),
        *((name, "10", ["", ""]) for name in ("Patient", "group_id")),
    ],
)
def test_which_columns_hold_patients(heading, cells, found):
    write({"a.csv": f"image,text,{heading}\n0,a,{cells[0]}\n1,b,{cells[1]}\n"})
    assert groups() == found


def test_a_patient_beats_a_study_and_may_stand_in_an_inner_object():
    write({"images/0.json": json.dumps({"caption": "a", "study_id": 1, "meta": {"AnonPatientID": "P7"}})}, count=1)
    assert groups() == ["p7"]


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("cyst/patient017_frame01.png", "patient017"),
        ("sub-17_T1w.png", "sub-17"),
        ("/home/subject1/Patient3/a.png", "patient3"),
        ("files/p10/p10000001/s50000001/a.jpg", "10000001"),
        *((path, "") for path in ("sub1/a.png", "sub_2.png", "fig1_sub-2.png", "outpatient1/a.png", "patient3d/a.png")),
    ],
)
def test_a_path_may_name_the_patient(path, group):
    assert group_of("", path, b"", Source()).strip() == group


@pytest.mark.parametrize("kind", ["a.jsonl", "a.parquet", "images"])
@pytest.mark.parametrize("column", [None, "none", "site"])
def test_no_id_is_passed_on_whatever_gives_the_groups(kind, column):
    row = {"caption": "a", "site": "s", "patient_id": "Marker", "meta": {"MRN": "Marker", "view": "frontal"}}
    write({"a.jsonl": pools.as_jsonl([row | {"image": "0.png"}]), "images/0.json": json.dumps(row)}, count=1)
    pq.write_table(pa.Table.from_pylist([row | {"image": IMAGES[0]}]), "data/a.parquet")
    (shard,) = pools.shards(f"data/{kind}", group_column=column)
    told = repr(Origins(Store(Path("work"))).of(shard).to_pylist())
    assert "frontal" in told and "Marker" not in told


# Labels


def test_isic_has_one_hot_columns_and_splits_within_its_names():
    for split, first in (("Training", 0), ("Test", 2)):
        table = f"image,MEL,NV,UNK\nISIC_{first},1.0,0.0,0.0\nISIC_{first + 1},0.0,1.0,0.0\n"
        files = {f"Task3_{split}_Input/ISIC_{n}.jpg": IMAGES[n] for n in (first, first + 1)}
        write(files | {f"Task3_{split}_GroundTruth.csv": table}, count=0)
    write({"Task3_Training_LesionGroupings.csv": "image,lesion_id,diagnosis_confirm_type\nISIC_0,L,histology"}, count=0)
    assert pairs() == pairs(role="target") == {0: "MEL", 1: "NV"}
    assert measured(class_names={"MEL": "melanoma"}) == ("classification", {2: ["melanoma"], 3: ["nv"]})
    with pytest.raises(UserError, match="test data"):
        pools.shards("data/Task3_Test_GroundTruth.csv", "target")


def test_chexpert_has_uncertain_and_blank_flags_and_paths_from_the_folder_above():
    cells = ["1.0,,", ",1.0,1.0", ",-1.0,1.0", ",-1.0,0.0", "0.0,0.0,"]
    rows = "".join(f"data/valid/patient{n}/s/a.jpg,{n % 2},{flags}\n" for n, flags in enumerate(cells))
    write({"valid.csv": "Path,Sex,No Finding,Edema,Pleural Effusion\n" + rows}, "valid/patient{}/s/a.jpg", 5)
    Path("above").mkdir()
    Path("data").rename("above/data")
    path = "above/data/valid.csv"
    assert pairs(path) == {0: "No Finding", 1: "Edema and Pleural Effusion", 2: "Pleural Effusion", 4: "no finding"}
    assert [reason for _, reason in pools.read(path)[1]] == ["its only labels are uncertain"]
    expected = {0: [], 1: ["edema", "pleural effusion"], 2: ["pleural effusion"], 3: [], 4: []}
    assert measured(path) == ("multilabel", expected)
    assert measured(path, label_column="Edema") == ("multilabel", {0: [], 1: ["edema"], 2: [], 3: [], 4: []})


def test_flags_can_be_words_and_can_be_chosen():
    write({"a.csv": "image,label,Mass,Fracture,Age\n0,x,YES,NO,50\n1,y,yes,Yes,60\n"})
    assert pairs(label_column=["Mass", "Fracture"]) == {0: "Mass", 1: "Mass and Fracture"}
    with pytest.raises(UserError, match=r"`Age` .* pool\.label_column"):
        pairs(label_column=["Mass", "Age"])


def test_one_column_of_ones_and_zeros_is_a_flag_unless_they_have_names():
    write({"a.csv": "image,Edema,Result\n0,1,positive\n1,0,negative\n"})
    assert pairs(label_column="Edema") == {0: "Edema", 1: "no finding"}
    assert pairs(label_column="Result", templates=["{c}"]) == {0: "positive", 1: "negative"}
    write({"classnames.txt": "dry\nwet"})
    assert pairs(label_column="Edema") == {0: "wet", 1: "dry"}


def test_a_spoilt_cell_loses_no_label_and_a_count_is_none():
    write({"a.csv": "image,Mass,Edema,Visit\n0,1e0,0,0\n1,0,1,1\n2,1,1,2\n"})
    assert pairs() == {0: "Mass", 1: "Edema", 2: "Mass and Edema"}
    write({"a.csv": "image,Mass,Edema\n0,1,0\n1,0,1\n2,1,#REF!\n"})
    with pytest.raises(UserError, match=r"`Edema` .* mend that cell"):
        pairs()


def test_vinbigdata_has_a_row_for_each_box_and_reader():
    boxes = [(0, "No finding"), (1, "Nodule"), (0, "No finding"), (2, "No finding"), (1, "Mass"), (2, "Mass")]
    write({"a.csv": pools.as_csv([("image_id", "class_name", "rad_id"), *((*box, "R1") for box in boxes)])})
    assert pairs() == {0: "No finding", 1: "Mass and Nodule", 2: "Mass"}
    assert measured() == ("multilabel", {0: [], 1: ["mass", "nodule"], 2: ["mass"]})


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_an_images_rows_changes_nothing(order):
    rows = ["0,0,1", "0,1,0", "1,0,0", "1,-1,0", "2,-1,0", "2,0,1"][::order]
    write({"a.csv": "\n".join(["image,Edema,Mass", *rows])})
    assert pairs() == {0: "Edema and Mass", 2: "Mass"}


def test_rsna_names_its_images_by_patient_and_its_classes_by_number():
    write({"a.csv": "patientId,x,y,width,height,Target\np0,,,,,0\np1,5,5,9,9,1\np1,1,1,2,2,1\n"}, "images/p{}.png")
    with pytest.raises(UserError, match="class_names"):
        pairs()
    assert pairs(class_names=["normal", "opacity"]) == {0: "normal", 1: "opacity"}
    for names in (["normal", "opacity"], {"0": "normal", "1": "opacity"}):
        assert measured(class_names=names) == ("classification", {0: ["normal"], 1: ["opacity"]})


@pytest.mark.parametrize(
    "table",
    [
        "lesion_id,image_id,dx,dx_type\nL1,0,nv,histo\nL2,1,mel,histo\n",  # HAM10000
        "patient_id,smoke,itch,diagnostic,img_id\nP1,True,False,nv,0.png\nP2,False,True,mel,1.png\n",  # PAD-UFES-20
        "Image Name,Majority Vote Label,Number of Annotators\n0.png,nv,6\n1.png,mel,0\n",  # MHIST
        "patientid,finding,folder,filename,clinical_notes\n1,nv,images,0.png,\n2,mel,images,1.png,\n",  # COVID X-rays
        "ImageID,PatientID,Labels\n0.png,7,['nv']\n1.png,8,['mel']\n",  # PadChest
    ],
)
def test_published_tables_with_headings_of_their_own(table):
    write({"a.csv": table})
    assert pairs() == {0: "nv", 1: "mel"}
    assert measured() == ("classification", {0: ["nv"], 1: ["mel"]})


def test_a_list_of_flags_in_one_cell():
    write({"a.csv": 'image,labels\n0,"[0, 1, 1]"\n1,"[0, 2]"\n', "classnames.txt": "a\nb\nc"})
    assert pairs() == {0: "b and c", 1: "a and c"}


def test_a_workbook_with_a_title_and_a_sheet_for_each_split():
    write({})
    sheets = {"About": [["Scans of 2020"]], "Train": [["Labels"], [], ["Image", "Diagnosis"], [0, "a"], [1, "b"]]}
    save_workbook("data/labels.xlsx", **sheets, Test=[["Diagnosis", "Image"], ["a", 2], ["b", 3]])
    assert pairs() == pairs("data/labels.xlsx") == {0: "a", 1: "b"}
    assert measured() == measured("data/labels.xlsx") == ("classification", {2: ["a"], 3: ["b"]})


def test_what_only_describes_class_folders_changes_nothing():
    write(
        {"cyst/a0001.png": IMAGES[0], "mass/a0002.png": IMAGES[1], "list.txt": "cyst/a0001.png 0\nmass/a0002.png 1"},
        count=0,
    )
    write({"labels.json": json.dumps([{"image": f"a000{n + 1}.png", "label": n} for n in range(2)])}, count=0)
    save_workbook("data/about.xlsx", Files=[["FILE NAME", "FORMAT"], ["a0001", "PNG"], ["a0002", "PNG"]])
    assert pairs() == {0: "cyst", 1: "mass"}
    assert measured()[1] == {0: ["cyst"], 1: ["mass"]}


def test_a_guess_in_a_workbook_does_not_beat_class_folders(logged):
    write({"cyst/a1.png": IMAGES[0], "cyst/a2.png": IMAGES[1], "mass/a3.png": IMAGES[2]}, count=0)
    rows = [["File", "Smoker", "Biopsied"], ["a1", "yes", "no"], ["a2", "no", "yes"], ["a3", "no", "yes"]]
    save_workbook("data/about.xlsx", Files=rows)
    assert pairs() == {0: "cyst", 1: "cyst", 2: "mass"} and "about.xlsx; to use that" in logged.text
    assert pairs("data/about.xlsx") == {0: "Smoker", 1: "Biopsied", 2: "Biopsied"}


# JSON


@pytest.mark.parametrize(
    "document",
    [
        {"a/0.png": "d41d8cd98f00", "b/1.png": "9e107d9d372b"},
        {"a/0.png": 0, "b/1.png": 1},
        {"a/0.png": [1, 2, 3, 4], "b/1.png": [5, 6, 7, 8]},
        [{"file": "a/0.png", "title": "IMG 0"}, {"file": "b/1.png", "title": "IMG 1"}],
    ],
)
def test_checksums_boxes_and_titles_do_not_beat_the_folders(document):
    write({"a/0.png": IMAGES[0], "b/1.png": IMAGES[1], "about.json": json.dumps(document)}, count=0)
    assert pairs() == {0: "a", 1: "b"}


def test_a_mapping_from_file_to_class():
    write({"about.json": json.dumps({"0.png": "cyst", "1.png": "mass"})})
    assert measured("data/about.json") == ("classification", {0: ["cyst"], 1: ["mass"]})


@pytest.mark.parametrize("splits", [{"train": ["a/0.png"], "test": ["b/2.png"]}, {"0.png": "train", "2.png": "test"}])
def test_splits_in_a_json_file(splits):
    write({"a/0.png": IMAGES[0], "b/1.png": IMAGES[1], "b/2.png": IMAGES[2], "split.json": json.dumps(splits)}, count=0)
    assert pairs() == {0: "a", 1: "b"}


def test_rows_under_a_key_that_only_starts_like_a_split():
    write({"a.json": json.dumps({"values": [{"image": "0.png", "caption": LUNGS}]})})
    assert pairs("data/a.json") == {0: LUNGS}


def test_coco_captions_and_objects():
    for split, ids in (("train2017", (0, 1)), ("val2017", (2, 3))):
        images = [{"id": n, "file_name": f"{n}.jpg"} for n in ids]
        captions = [{"image_id": n, "id": 9, "caption": f"{word} {n}"} for word in ("one", "two") for n in ids]
        objects = {"annotations": [{"image_id": n, "category_id": 5 + n % 2} for n in ids]}
        objects["categories"] = [{"id": 5, "name": "cat"}, {"id": 6, "name": "dog"}]
        files = {f"annotations/captions_{split}.json": json.dumps({"images": images, "annotations": captions})}
        files[f"annotations/instances_{split}.json"] = json.dumps({"images": images} | objects)
        write(files | {f"{split}/{n}.jpg": IMAGES[n] for n in ids}, count=0)
    assert pairs() == pairs("data/annotations/captions_train2017.json") == {0: "one 0", 1: "one 1"}
    assert pairs(role="target") == {2: "one 2", 3: "one 3"}
    assert measured("data/annotations/captions_val2017.json")[1] == {2: ["one 2", "two 2"], 3: ["one 3", "two 3"]}
    assert measured("data/annotations/instances_val2017.json")[1] == {2: ["cat"], 3: ["dog"]}


def test_karpathys_splits_overrule_the_folders():
    images = [
        {"filepath": "val2014", "filename": f"{n}.png", "split": split, "sentences": [{"raw": LUNGS}, {"raw": HEART}]}
        for n, split in enumerate(("train", "restval", "val", "test"))
    ]
    write({"dataset_coco.json": json.dumps({"images": images, "dataset": "coco"})}, "val2014/{}.png")
    assert pairs("data/dataset_coco.json") == pairs() == {0: LUNGS, 1: LUNGS}
    assert measured("data/dataset_coco.json") == ("retrieval", {3: [LUNGS, HEART]})


def test_r2gen_has_a_list_of_reports_for_each_split():
    def study(n):
        return {"id": f"CXR{n}", "report": LUNGS, "image_path": [f"CXR{n}/0.png", f"CXR{n}/1.png"]}

    write(
        {"annotation.json": json.dumps({"train": [study(0)], "val": [study(1)], "test": [study(2)]})},
        "images/CXR{}/0.png",
    )
    assert (pairs(), pairs(role="target")) == ({0: LUNGS}, {1: LUNGS})
    assert measured("data/annotation.json") == measured() == ("retrieval", {2: [LUNGS]})


def test_a_mapping_from_file_to_caption_beats_the_folders():
    write(
        {"a/0.png": IMAGES[0], "b/1.png": IMAGES[1], "texts.json": json.dumps({"0.png": LUNGS, "1.png": [HEART]})},
        count=0,
    )
    assert pairs() == {0: LUNGS, 1: HEART}


# Lists and guesses


@given(st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map(str.strip).filter(bool)))
def test_a_list_is_read_however_it_was_printed(texts):
    for printed in (json.dumps(texts), repr(texts), f"[{chr(10).join(map(repr, texts))}]"):
        assert as_texts(printed) == texts


@pytest.mark.parametrize("text", ["[1]", "[A] before, [B] after [C]", "[left lung]", "['a'] and ['b']"])
def test_brackets_alone_make_no_list(text):
    assert as_texts(text) == [text]


@pytest.mark.parametrize("text", ["['a', None]", "[nan 'a']", '["a", null]', "[{'raw': 'a', 'tokens': []}]"])
def test_a_printed_list_may_have_gaps_or_objects(text):
    assert as_texts(text) == ["a"]


def test_an_empty_column_of_figure_captions_does_not_beat_the_text():
    write({"a.csv": f"image,text,img_caption\n0,{LUNGS},\n"})
    assert pairs() == {0: LUNGS}


def test_flickrs_lists_give_a_pool_one_caption_and_a_benchmark_all():
    rows = [(json.dumps([LUNGS, HEART]), "[1, 2]", split, f"{n}.png") for n, split in enumerate(("train", "test"))]
    write({"a.csv": pools.as_csv([("raw", "sentids", "split", "filename"), *rows])})
    assert pairs() == pairs(caption_column="raw") == {0: LUNGS}
    assert measured() == ("retrieval", {1: [LUNGS, HEART]})


def test_a_column_that_holds_images_beats_an_id():
    rows = [{"id": "a", "images": [{"bytes": IMAGES[0], "path": None}], "caption": LUNGS}]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert pairs("a.parquet") == {0: LUNGS}
    write({"a.csv": "id,original,text\n1,gone.png,a\n"})
    assert pairs() == {1: "a"}


def test_a_question_is_no_caption(command):
    rows = [{"image": "0.png", "text": text, "fig_caption": LUNGS} for text in ("Which organ?", "Name it.\n<image>")]
    write({"a.jsonl": pools.as_jsonl(rows)})
    assert {pair.caption for pair in pools.read("data")[0]} == {LUNGS}
    assert measured() == ("retrieval", {0: [LUNGS]})
    assert (
        "caption: 'fig_caption'" in command("inspect", "data").out and "over: 'text'" in command("inspect", "data").out
    )
    write({"a.jsonl": pools.as_jsonl({"image": "0.png", "text": row["text"]} for row in rows)})
    with pytest.raises(UserError, match=r"`text` .* holds questions.*pool\.caption_column"):
        pairs()


def test_a_rival_for_the_captions_is_named(logged):
    write({"a.csv": f"image,title,blip_caption\n0,{LUNGS},{HEART}\n"})
    assert pairs() == {0: LUNGS}
    assert "from 'title', not 'blip_caption'" in logged.text and "image: 'image'; caption: 'title'" in logged.text


@pytest.mark.parametrize(
    ("name", "line"),
    [("results.token", "{}.png#0\t{}"), ("notes.xml", "<figure file='{}.png'>{}</figure>"), ("captions.txt", "{} {}")],
)
def test_captions_that_cannot_be_read_stop_the_folders_from_standing_in(name, line):
    text = "\n".join(line.format(n, caption) for n, caption in enumerate((LUNGS, HEART)))
    write({"a/0.png": IMAGES[0], "b/1.png": IMAGES[1], name: text}, count=0)
    with pytest.raises(UserError, match=rf"{name} seems to hold captions.*pool\.templates"):
        pairs()
    assert pairs(templates=["{c}"]) == {0: "a", 1: "b"}


def test_inspect_looks_at_the_end_of_a_table_too(command):
    rows = [(f"{n}.png", "a") for n in [0] * 110 + ["cut"] * 10]
    write({"images/cut.png": IMAGES[0][:99], "a.csv": pools.as_csv([("image", "text"), *rows * 4])})
    assert "unreadable image" in json.loads(command("inspect", "data", "--json").out)["problems"]


# Masks and quotes


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/case ({n}).png", "{c}/case ({n})_mask_1.png"),
        ("{c}/ISIC_000{n}.jpg", "truth/ISIC_000{n}_Segmentation.png"),
        ("{c}/{n}.png", "{c}/mask_{n}.png"),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/images/{n}.png", "{c}/masks/{n}_mask.png"),
        ("{c}/imagesTr/x/{n}.png", "{c}/labelsTr/x/{n}.png"),
        ("{c}/image_{n}.png", "{c}/mask_{n}.png"),
        ("{c}/{n}_img.png", "{c}/{n}_seg.png"),
    ],
)
def test_masks_are_left_out_and_counted(logged, image, mask):
    for n, name in enumerate(("cyst", "mass")):
        write({image.format(c=name, n=n): IMAGES[n], mask.format(c=name, n=n): IMAGES[n + 2]}, count=0)
    write({"classnames.txt": "cyst\nmass"}, count=0)
    assert pairs() == {0: "cyst", 1: "mass"} and "2 masks are left out" in logged.text
    assert measured()[1] == {0: ["cyst"], 1: ["mass"]}


def test_masks_in_a_table_of_labels_are_left_out_too():
    write({"images/0_mask.png": IMAGES[4], "a.csv": "image,label\n0.png,a\n0_mask.png,a\n1.png,b\n"})
    assert pairs() == {0: "a", 1: "b"} and measured()[1] == {0: ["a"], 1: ["b"]}


def test_pictures_of_masks_are_kept():
    write(
        {"mask/1.png": IMAGES[0], "bare/1.png": IMAGES[1], "mask/face_mask.png": IMAGES[2], "bare/face.png": IMAGES[3]},
        count=0,
    )
    assert len(pairs()) == 4


def test_two_stray_quotes_swallow_no_rows():
    rows = [("image", "text"), ("0.png", '"Halo sign'), ("1.png", "plain"), ("2.png", 'a screen of 24"')]
    write({f"a.{kind}": "\n".join(map(separator.join, rows)) for kind, separator in (("tsv", "\t"), ("csv", ","))})
    assert list(pairs("data/a.tsv").values()) == [text for _, text in rows[1:]]
    with pytest.raises(UserError, match=r"line 2 .* stray quote \(it joins 3 rows"):
        pairs("data/a.csv")


# A benchmark's settings


def test_a_benchmark_has_a_pools_settings():
    pools.write_files(
        "tables", {"a.csv": "Bild;Größe;Befund;Teil\n0;x;one;Prüfung\n1;y;two;Prüfung\n".encode("cp1252")}
    )
    settings = {"images": str(write({})), "image_column": "Bild", "encoding": "cp1252"}
    assert measured("tables", **settings, caption_column="Befund") == ("retrieval", {0: ["one"], 1: ["two"]})
    (found,) = benchmarks("tables", **settings, label_column="Größe", templates="a {c}", class_names={"x": "ex"})
    assert found.prompts() == ["a ex", "a y"]
    with pytest.raises(UserError, match=r"evaluate\.label_column"):
        benchmarks("tables", **settings, label_column="Klasse")


def test_among_several_benchmarks_a_column_setting_applies_where_it_fits():
    for name, heading in (("chest_test", "label"), ("skin_test", "verdict")):
        write({f"{name}/a.csv": f"image,{heading}\n0,a\n1,b"}, name + "/{}.png")
    assert [found.classes for found in benchmarks("data", label_column="verdict")] == [["a", "b"]] * 2
    with pytest.raises(UserError, match=r"evaluate\.split_column"):
        benchmarks("data", label_column="verdict", split_column="part")
