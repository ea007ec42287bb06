"""Small stand-ins for the published benchmarks, each in its publisher's layout."""

import csv
import io
import json
import zipfile

import numpy as np
import pyarrow as pa

import toy

COUNT = 8


def image(number):
    return toy.colour_image(list(toy.COLOURS)[number % 4], number)


def npy(values):
    file = io.BytesIO()
    np.save(file, np.array(values))
    return file.getvalue()


def write_webdataset(folder, answers, classes=None, templates=("a {c} patch",), task=None, split="test"):
    """`answers` has {extension: bytes} for each image. They are spread over two shards."""
    samples = [
        [(f"s{number:07}.{extension}", content) for extension, content in ({"png": image(number)} | answer).items()]
        for number, answer in enumerate(answers)
    ]
    for shard, part in enumerate((samples[:3], samples[3:])):
        toy.write_tar(folder / split / f"{shard}.tar", [member for sample in part for member in sample])
    (folder / split / "nshards.txt").write_text("2\n")
    if classes:
        (folder / "classnames.txt").write_text("\n".join(classes) + "\n")
        (folder / "zeroshot_classification_templates.txt").write_text("\n".join(templates) + "\n")
    if task:
        (folder / "dataset_type.txt").write_text(task)
    return folder


def labelled(labels):
    return [{"cls": str(label).encode()} for label in labels]


def write_npz(file, labels, grey=False):
    file.parent.mkdir(parents=True, exist_ok=True)
    random, arrays = np.random.default_rng(0), {}
    for split in ("train", "val", "test"):
        arrays[f"{split}_images"] = random.integers(
            256, size=(len(labels), 28, 28, *(() if grey else (3,))), dtype="u1"
        )
        arrays[f"{split}_labels"] = np.array(labels, "u1")
    np.savez_compressed(file, **arrays)
    return file


def write_csv(file, header, rows):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def write_zip(file, names):
    with zipfile.ZipFile(file, "w") as archive:
        for number, name in enumerate(names):
            archive.writestr(name, image(number))


def webdataset(entry, folder):
    answers = labelled(number % 2 for number in range(COUNT))
    if entry.name.startswith(("wilds/", "fairness/")):
        answers = [answer | {"npy": npy([number % 3, 2017, 5])} for number, answer in enumerate(answers)]
    write_webdataset(folder, answers, entry.classes or [*toy.COLOURS, "grey", "black"])


def medmnist(entry, folder):
    labels = np.arange(COUNT)[:, None] % len(entry.classes)
    labels = labels == np.arange(14) if entry.name == "chestmnist" else labels
    write_npz(folder / f"{entry.name}_224.npz", labels, grey=entry.group == "radiology")


def captioned_zip(entry, folder):
    write_zip(folder / "images_test.zip", [f"images_test/{number}.jpg" for number in range(COUNT)])
    rows = [(json.dumps([f'a "{n}", large', f"thing {n}"]), "test", f"{n}.jpg") for n in reversed(range(COUNT))]
    write_csv(folder / "test.csv", ("raw", "split", "filename"), rows)


def winogavil(entry, folder):
    names = [f"thing{number}" for number in range(12)]
    write_zip(folder / "winogavil_images.zip", [f"winogavil_images/{name}.jpg" for name in names])
    puzzles = ("Apple", 5), ("pear", 10), ("orange", 12)
    rows = [(cue, json.dumps(names[:size]), json.dumps(names[1:4])) for cue, size in puzzles]
    write_csv(folder / "winogavil_dataset.csv", ("cue", "candidates", "associations"), rows)


def lc25000(entry, folder):
    classes = "colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc"
    names = [f"lung_colon_image_set/{it.split('_')[0]}_image_sets/{it}/{it.replace('_', '')}1.jpeg" for it in classes]
    write_zip(folder / "LC25000.zip", [*names, "__MACOSX/lung_n/._lungn1.jpeg"])


def chestxray14(entry, folder):
    findings = "No Finding", "Atelectasis|Hernia", "Pleural_Thickening", "Atelectasis", "Mass"
    names = [f"{number:08}_000.png" for number in range(len(findings))]
    (folder / "images").mkdir()
    for number, name in enumerate(names):
        (folder / "images" / name).write_bytes(image(number))
    rows = [(name, found, 1) for name, found in zip(names, findings, strict=True)]
    write_csv(folder / "Data_Entry_2017_v2020.csv", ("Image Index", "Finding Labels", "Patient ID"), rows)
    (folder / "test_list.txt").write_text("\n".join(names[:-1]))


def micro_bench(entry, folder):
    subsets = {"tang_et_al_2019": ("caa", "cored", "diffuse", "negative"), "icpr2020_pollen": ("alnus", "hazel_pollen")}
    rows = [
        {
            "image_id": f"{subset}-{name}",
            "image": {"bytes": image(n), "path": None},
            "dataset": subset,
            "label_name": name,
        }
        for subset, names in (subsets | {"wong_et_al_2022": ("caa",)}).items()
        for n, name in enumerate(names)
    ]
    (folder / "perception" / "0.1.0").mkdir(parents=True)
    for number in range(2):
        table = pa.Table.from_pylist(rows[number::2])
        with pa.ipc.new_stream(
            folder / f"perception/0.1.0/ubench-test-{number:05}-of-00002.arrow", table.schema
        ) as file:
            file.write_table(table)


WRITERS = {
    it.__name__: it for it in (webdataset, medmnist, captioned_zip, winogavil, lc25000, chestxray14, micro_bench)
}


def write_published(entries, downloads):
    for entry in entries:
        if not (folder := downloads / entry.folder).exists():
            folder.mkdir(parents=True)
            WRITERS[entry.layout](entry, folder)
    return str(downloads)
