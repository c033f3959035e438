"""Compare runs over their seeds, and write a page and CSV files of them."""

import argparse

import gptjax
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import require

EXAMPLE = "gptjax report --workdir=runs/rates --baseline=optimizer.learning_rate=2e-3"
ON_CPU = True  # Runs in progress hold the devices.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="a sweep, a run, or any folder of runs")
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="KEY=V",
        help="show differences from the group with this setting, paired by seed; repeat it for more settings",
    )
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="sample the N best groups (default: 3)")
    parser.add_argument("--plot", metavar="FILE", help="also save the main plots as a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    for pair in args.baseline:
        require("=" in pair, f"--baseline={pair} should be a setting and its value, such as optimizer.name=adamw.")
    baseline = dict(pair.split("=", 1) for pair in args.baseline)
    report = gptjax.report(args.workdir, baseline, samples=args.samples)
    if args.json:
        for group in report.groups:
            print_json(group)
    else:
        print(report, flush=True)
    if report.page:
        console.note(f"The page is {report.page}.")
    if args.plot:
        report.plot(args.plot)
