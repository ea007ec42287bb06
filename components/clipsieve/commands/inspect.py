"""Say what a pool holds: its format, counts, sample pairs and problems, and the time and disk that it will take."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError
from clipsieve.progress import log

if TYPE_CHECKING:
    from clipsieve.features.estimate import Saving
    from clipsieve.readers.pairs import Pair
    from clipsieve.settings import Settings

LISTED = ("uid", "caption", "name", "reason")
WORTH_SCREENING = 0.8  # the share that is embedded all the same


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder, file, glob or URL; it is read with the pool's settings")
    add_settings_arguments(parser)
    parser.add_argument("--target", action="store_true", help="read it as the target, with the target's settings")
    parser.add_argument("--measure", action="store_true", help="load the model, time it, and count cut captions")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the findings as JSON")
    output.add_argument("--list", action="store_true", help="read it all; print each pair's uid and name as JSON Lines")


def main(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal
    from tabulate import tabulate

    from clipsieve.features.estimate import estimate_run, estimate_screen
    from clipsieve.models.locate import locate_model
    from clipsieve.readers.names import read_names
    from clipsieve.readers.pool import find_pool
    from clipsieve.readers.survey import survey
    from clipsieve.store.artifacts import Store
    from clipsieve.training.cost import training_cost

    settings, role = read_settings(arguments), "target" if arguments.target else "pool"
    source = getattr(settings, role).model_copy(update={"path": arguments.path})
    if arguments.target and (names := read_names(source)):
        listed = "\n".join(json.dumps({"uid": None, "name": name, "caption": name}) for name in names)
        described = "\n".join([f"{len(names):,} names, and no pairs:", *map(repr, names)])
        as_json = json.dumps({"format": "names", "names": names})
        print(listed if arguments.list else as_json if arguments.json else described)
        return
    found = find_pool(source, role, settings)
    if arguments.list:
        for shard in found.shards:
            for item in shard.read():
                print(json.dumps({key: value for key, value in vars(item).items() if key in LISTED}))
        return
    findings, pairs = survey(found)
    cost, saving = 0.0, None
    target_size, target_pairs = _target(settings) if role == "pool" else (0, [])
    if role == "pool":
        cost = training_cost(settings.model_copy(update={"pool": source}), findings.items, target_size)
    measure = arguments.measure and pairs and not findings.stored_bytes
    with redirect_stdout(sys.stderr):
        model = locate_model(settings.model, Store(settings.workdir)) if measure else None
        estimate = estimate_run(findings, pairs, model, settings.embed, cost)
    if role == "pool" and pairs and not findings.stored_bytes:
        saving = estimate_screen(
            findings.items, pairs, target_pairs, settings.embed, settings.select.share, estimate.seconds
        )
    if arguments.json:
        estimates = {"estimate": asdict(estimate), "screen": saving and asdict(saving)}
        print(json.dumps(asdict(findings) | estimates, indent=1))
        return

    spread = "{least} to {most} {unit}, median {median}"
    cut = "" if estimate.cut_captions is None else f"; {estimate.cut_captions:.0%} pass the token limit and are cut"
    about = "about " if findings.items_estimated else ""
    problems = [
        f"{name}: {problem.count:,} of {problem.of:,}, such as {problem.example!r}"
        for name, problem in findings.problems.items()
    ]
    embed = saving.seconds if saving and settings.embed.screen else estimate.seconds
    times = _, select, train = embed, estimate.selection_seconds, estimate.training_seconds
    whole = f"about {_clock(sum(times))} without benchmarks: {_clock(select)} to select, {_clock(train)} to train"
    sections = {
        "format": findings.format,
        "columns": "\n".join(findings.columns).replace("; ", "\n"),
        "pairs": f"{about}{findings.items:,} in {findings.shards:,} shard{'s' * (findings.shards > 1)}",
        "patients": f"{findings.groups:,} in the sample" if findings.groups else "no ids in the sample",
        "images": spread.format(unit="pixels", **findings.image_pixels) if findings.image_pixels else "",
        "captions": spread.format(unit="words", **findings.caption_words) + cut if findings.caption_words else "",
        "samples": "\n".join("{name!r:.50} {image} {caption!r:.100}".format(**pair) for pair in findings.examples),
        "problems": "\n".join(problems) or f"none in a sample of {findings.sampled:,}",
        "time": f"about {_clock(estimate.seconds)} to embed ({estimate.basis})",
        "screen": _saved(saving, estimate.seconds) if saving else "",
        "whole run": whole if role == "pool" else "",
        "disk": f"about {decimal(estimate.disk_bytes)} in the workdir, and the trained model",
    }
    rows = [(title, text) for title, text in sections.items() if text]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def _saved(saving: "Saving", whole_seconds: float) -> str:
    if saving.embedded > WORTH_SCREENING:
        return f"embed.screen would save little, and embed about {saving.embedded:.0%} of the pairs ({saving.basis})"
    saved = _clock(whole_seconds - saving.seconds)
    return f"embed.screen would save about {saved}, and embed {saving.embedded:.0%} of the pairs ({saving.basis})"


def _target(settings: "Settings") -> tuple[int, list["Pair"]]:
    """Its size, and a sample. A fault in the target must not hide what the pool holds."""
    from clipsieve.readers.names import read_names
    from clipsieve.readers.pool import find_pool
    from clipsieve.readers.survey import survey

    try:
        if settings.target.path and not read_names(settings.target):
            findings, pairs = survey(find_pool(settings.target, "target", settings))
            return findings.items, pairs
    except UserError as error:
        log.warning("the estimate leaves out the target: %s", error)
    return 0, []


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
