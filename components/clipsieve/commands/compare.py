"""Compare selectors and budgets in minutes, by training heads on the stored features."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    add = parser.add_argument
    add("--methods", nargs="+", metavar="NAME", help="selectors (default: select.method, clip and random)")
    add("--fractions", nargs="+", metavar="SHARE", type=float, default=[0.05, 0.1, 0.3], help="default: 0.05 0.1 0.3")
    add("--seeds", metavar="N", type=int, default=3, help="trainings of each subset (default: 3)")
    add("--steps", metavar="N", type=int, default=300, help="steps of every training (default: 300)")
    add("--held-out", metavar="SHARE", type=float, help="the target's part that judges (default: 0.3 to 0.5)")
    add("--choices", metavar="N", type=int, default=32, help="captions that an image picks from (default: 32)")
    add("--with-target", action="store_true", help="add the rest of the target to each subset and to the whole pool")
    add("--json", action="store_true", help="print the results as JSON")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.registry.sharing import COMPARISON_FILES
    from clipsieve.stages.job import Job
    from clipsieve.stages.runner import check, run_pipeline
    from clipsieve.studies.compare.output import as_table
    from clipsieve.studies.compare.record import record
    from clipsieve.studies.compare.request import USUAL_SHARE, Request, share_to_hold_out

    settings = read_settings(arguments)
    request = Request(
        methods=tuple(dict.fromkeys(arguments.methods or (settings.select.method, "clip", "random"))),
        fractions=tuple(sorted(set(arguments.fractions))),
        held_out=USUAL_SHARE if arguments.held_out is None else arguments.held_out,
        **{name: getattr(arguments, name) for name in ("seeds", "steps", "choices", "with_target")},
    )
    if settings.embed.screen:
        log.warning("compare: its baselines need the whole pool, so embed.screen is off and the rest is embedded")
    job = Job(request.scoring_settings(settings))
    with redirect_stdout(sys.stderr):
        check(job, job.plan("score"))
        from clipsieve.studies.compare.comparison import compare  # torch, once the quick checks have passed

        if arguments.held_out is None and "target" in job.roles:
            target_pairs = run_pipeline(job, "embed")["embed"].summary["target"]["pairs"]
            request = replace(request, held_out=share_to_hold_out(target_pairs))
            job = Job(request.scoring_settings(settings))
        folder = compare(job, request)
    comparison = json.loads((folder / "compare.json").read_bytes())
    files = [folder / name for name in COMPARISON_FILES]
    if arguments.json:
        print(json.dumps(comparison | {"path": str(folder)}), flush=True)
    else:
        print(as_table(comparison), "", *files, "", comparison["recommendation"]["text"], sep="\n", flush=True)
    if url := record(settings, job, request, folder, comparison):
        log.info("compare: in MLflow at %s", url)
