"""Train a small model on prototypes, and on random, herding and k-center pairs, and compare retrieval recall."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--pairs", type=int, nargs="+", metavar="M", help="sizes (default: synthesize.pairs, or 100)")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="trials of each size (default: 5)")
    parser.add_argument("--backbone", default="resnet50.a1_in1k", help="a timm model (default: %(default)s)")
    parser.add_argument("--train-backbone", action="store_true", help="train it too, not the projections alone")
    parser.add_argument("--steps", type=int, default=100, metavar="N", help="training steps (default: 100)")
    parser.add_argument("--json", action="store_true", help="print each seed's recalls as JSON")


def main(arguments: argparse.Namespace) -> None:
    from clipsieve.settings.curation import MOST_PAIRS

    settings = read_settings(arguments)
    sizes = sorted(set(arguments.pairs or [settings.synthesize.pairs or 100]))
    if sizes[0] < 2 or sizes[-1] > MOST_PAIRS or min(arguments.seeds, arguments.steps) < 1:
        raise UserError(f"--pairs should be from 2 to {MOST_PAIRS}, and --seeds and --steps at least 1")

    from clipsieve.studies.prototypes.trials import as_table, run_trials

    with redirect_stdout(sys.stderr):
        results = run_trials(
            settings, sizes, arguments.seeds, arguments.backbone, arguments.steps, arguments.train_backbone
        )
    print(json.dumps([vars(result) for result in results]) if arguments.json else as_table(results))
