"""Show how a run stands and what it warns of, or the batch of one step as text."""

import argparse
import dataclasses

import gptjax
from gptjax.cli.output import print_json

EXAMPLE = "gptjax inspect --workdir=runs/novel --step=120"
ON_CPU = True  # The run may be holding the devices.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="a run's folder or gs:// path")
    parser.add_argument("--step", type=int, metavar="N", help="show this step's batch, with each row's source")


def run(args: argparse.Namespace) -> None:
    found = gptjax.inspect(args.workdir, args.step)
    if not args.json:
        print(found, flush=True)
        return
    for each in [found] if args.step is None else found.rows:
        print_json(dataclasses.asdict(each))
