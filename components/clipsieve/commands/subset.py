"""List the versions of subsets, compare two, restore one, or write one as WebDataset shards."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.versioning.dvc_project import Project
    from clipsieve.versioning.subset_versions import SubsetVersion

VERSION = "NAME@vN, NAME for its latest, or the model that was trained on it: models:/NAME@ALIAS or models:/NAME/N"
PAIRS_SHOWN = 20  # by `diff`, for each reason


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    parsers = {}
    for name, action in {"list": _list, "diff": _diff, "get": _get, "export": _export}.items():
        parsers[name] = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        parsers[name].set_defaults(action=action)
        add_settings_arguments(parsers[name])
    parsers["list"].add_argument("name", nargs="?", help="only this subset's versions")
    parsers["diff"].add_argument("first", help=VERSION)
    parsers["diff"].add_argument("second")
    parsers["diff"].add_argument("--uids", action="store_true", help="also name each pair that differs")
    for name in ("list", "diff"):
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    for name in ("get", "export"):
        parsers[name].add_argument("version", help=VERSION)
        parsers[name].add_argument("-o", "--out", type=Path, metavar="DIR", help="a new folder (default: the tag)")
    parsers["export"].add_argument("--pairs-per-shard", type=int, default=10_000, metavar="N", help="default: 10,000")


def main(arguments: argparse.Namespace) -> None:
    arguments.action(arguments, read_settings(arguments))


def _list(arguments: argparse.Namespace, settings: "Settings") -> None:
    """List the versions."""
    from tabulate import tabulate

    from clipsieve.versioning.dvc_project import open_project
    from clipsieve.versioning.subset_versions import list_versions

    versions = list_versions(open_project(settings.version).git, arguments.name)
    if arguments.json:
        listed = [
            {"tag": version.tag, "commit": version.commit, "date": version.date} | version.record
            for version in versions
        ]
        print(json.dumps(listed))
    elif not versions:
        print("no versions yet; set version.name and run the pipeline, or `git fetch --tags`")
    else:
        columns = {
            "tag": [version.tag for version in versions],
            "date": [version.date[:10] for version in versions],
            "pairs": [f"{version.record['pairs']:,}" for version in versions],
            "method": [version.record["settings"]["select.method"] for version in versions],
            "pool": [version.record["pool"]["identity"] for version in versions],
        }
        print(tabulate(columns, "keys", "plain", colalign=("left", "left", "right"), disable_numparse=True))


def _diff(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Compare two versions: their pools and settings, and the file, caption and reason of each pair that differs."""
    from clipsieve.versioning.subset_diff import CHANGES, Side, compared
    from clipsieve.versioning.subset_versions import fetched

    (project, first), (_, second) = _resolve(arguments.first, settings), _resolve(arguments.second, settings)
    old, new = _described(first), _described(second)
    differing = {key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)}
    with (
        fetched(project, first) as before,
        fetched(project, second) as after,
        compared(Side(before, _private(first, settings)), Side(after, _private(second, settings))) as diff,
    ):
        named = CHANGES[1:] if arguments.uids else ()
        if arguments.json:
            result = {"first": first.tag, "second": second.tag, "differences": differing, **diff.counts}
            uids = {"uids": {change: partial(diff.uids, change) for change in named}} if named else {}
            _print_json(result | uids | {"pairs": diff.pairs})
            print()
            return
        counts = ", ".join(f"{count:,} {name}" for name, count in diff.counts.items() if count)
        print(f"{first.tag} -> {second.tag}:", counts)
        for key, values in differing.items():
            print(f"{key}:", " -> ".join(map(json.dumps, values)))
        for count, pairs in diff.by_reason(PAIRS_SHOWN):
            _print_reason(count, pairs)
        if diff.lacks_captions():
            print("\nFiles and captions are known only in the workdir in which a version was made.")
        sys.stdout.writelines(f"{change} {uid}\n" for change in named for uid in diff.uids(change))


def _print_json(value: object) -> None:
    """As `json.dumps` would write it. A function stands for a list that is too long to hold, and gives its items."""
    if isinstance(value, dict):
        print(end="{")
        for number, (key, item) in enumerate(value.items()):
            print(end=f"{', ' * bool(number)}{json.dumps(key)}: ")
            _print_json(item)
        print(end="}")
    elif callable(value):
        print(end="[")
        sys.stdout.writelines(", " * bool(number) + json.dumps(item) for number, item in enumerate(value()))
        print(end="]")
    else:
        print(end=json.dumps(value))


def _described(version: "SubsetVersion") -> dict[str, object]:
    record = version.record
    counts = {"synthetic pairs": record["synthetic_pairs"], "decisions": record.get("decisions", 0)}
    return {"pool": record["pool"]["identity"], **counts, **record["settings"]}


def _print_reason(count: int, pairs: list[dict]) -> None:
    """Texts are quoted, so that none can move the cursor or pass for a line of ours."""
    change, reason = pairs[0]["change"], pairs[0]["reason"]
    print(f"\n{count:,} {change}" + (f": {reason.replace('_', ' ')}" if reason else ""))
    for pair in pairs:
        captions = " -> ".join(repr(pair[name]) for name in ("caption_before", "caption") if pair[name])
        facts = [repr(pair[name])[1:-1] for name in ("uid", "origin") if pair[name]] + [captions]
        facts += [f"{name} {pair[name]!r}" for name in ("reviewer", "note") if pair[name]]
        print("  " + "  ".join(filter(None, facts)))
    if count > len(pairs):
        print(f"  and {count - len(pairs):,} more; --json gives them all")


def _private(version: "SubsetVersion", settings: "Settings") -> Path:
    from clipsieve.store.artifacts import Store
    from clipsieve.versioning.private import private_folder

    return private_folder(Store(settings.workdir), version.record["identity"])


def _get(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Restore a version's files into a new folder. A model's subset may also come from the workdir, without DVC."""
    from clipsieve.stages.model_subset import registered_model, restore_subset
    from clipsieve.versioning.subset_files import require_vacant, restore

    if model := registered_model(arguments.version, settings):
        require_vacant(out := (arguments.out or Path(model.subset_name)).resolve())
        name, pairs = model.subset_name, restore_subset(model, settings, out)
    else:
        project, version = _resolve(arguments.version, settings)
        require_vacant(out := (arguments.out or Path(version.tag)).resolve())
        name, pairs = version.tag, restore(project, version, out)
    print(f"{name}: {pairs:,} pairs, in {out}")


def _export(arguments: argparse.Namespace, settings: "Settings") -> None:
    """Write a version's images and captions as WebDataset shards. They come from pool.path, or the recorded pool."""
    from clipsieve.settings.load import settings_from
    from clipsieve.stages.job import Job
    from clipsieve.versioning.subset_files import corrected_captions, export, require_vacant
    from clipsieve.versioning.subset_versions import fetched

    if arguments.pairs_per_shard < 1:
        raise UserError(f"--pairs-per-shard is {arguments.pairs_per_shard}; it should be at least 1")
    project, version = _resolve(arguments.version, settings)
    recorded = {key: value for key, value in version.record["settings"].items() if key.startswith("pool.")}
    if settings.pool.path is None:
        settings = settings.model_copy(update={"pool": settings_from(recorded).pool})
    if settings.pool.embeddings:
        raise UserError("the pool is stored embeddings; set pool.path to its images, and pool.embeddings to null")
    pool = Job(settings).shards("pool")
    require_vacant(out := (arguments.out or Path(f"{version.tag}-shards")).resolve())
    from_images = recorded["pool.embeddings"] is None  # else the stored hashes are of vectors, and uids must do
    with fetched(project, version) as files:
        captions = corrected_captions(files, _private(version, settings), settings.select.decisions)
        export(files, pool, out, captions, per_shard=arguments.pairs_per_shard, check_content=from_images)
    print(f"{version.tag}: {version.record['pairs']:,} pairs as shards, in {out}")


def _resolve(reference: str, settings: "Settings") -> tuple["Project", "SubsetVersion"]:
    from clipsieve.stages.model_subset import registered_model, subset_version
    from clipsieve.versioning.dvc_project import open_project
    from clipsieve.versioning.subset_versions import find_version

    if model := registered_model(reference, settings):
        return subset_version(model, settings)
    project = open_project(settings.version)
    return project, find_version(project.git, reference)
