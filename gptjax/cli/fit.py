"""Fit a scaling law to a sweep or a CSV file, and spend a budget by it."""

import argparse
from pathlib import PurePath
from typing import Any

import gptjax
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import Error

EXAMPLE = "gptjax fit --runs=runs/sizes --budget=1e21"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs",
        required=True,
        metavar="DIR|CSV",
        help="a sweep's work directory, or a table of loss, parameters, and tokens or flops",
    )
    parser.add_argument("--budget", type=float, metavar="FLOPS", help="name the best size and token count for this")
    parser.add_argument("--drop_highest", type=int, default=0, metavar="N", help="leave out the N highest losses")
    parser.add_argument("--best_only", action="store_true", help="of each size and length, fit only the best settings")
    parser.add_argument("--resamples", type=int, default=400, metavar="N", help="of the bootstrap (default: 400)")
    parser.add_argument("--plot", metavar="FILE", help="a .png, .svg or .pdf (default: DIR/fit.png, or ./CSV-fit.png)")


def run(args: argparse.Namespace) -> None:
    from gptjax.research.report.drawing import format_of
    from gptjax.research.scaling.law import NAMES
    from gptjax.system.files import as_path

    if args.plot:
        format_of(args.plot)  # Refuses before the fit.
    options = {key: getattr(args, key) for key in ("budget", "drop_highest", "best_only", "resamples")}
    law = gptjax.fit_scaling_law(args.runs, **options)
    runs = as_path(args.runs)
    plot: Any = as_path(args.plot or (runs / "fit.png" if runs.is_dir() else f"{PurePath(args.runs).stem}-fit.png"))
    try:
        law.plot(plot)
    except (OSError, Error) as error:  # The fit is still worth having.
        console.warn(f"no plot. {str(error).rstrip('.')}. --plot names another place.")
        plot = None
    if args.json:
        fields = {name: getattr(law, name) for name in (*NAMES, "intervals", "error", "budget")}
        print_json(fields | {"points": len(law.points), "plot": plot and str(plot)})
    else:
        print(law)
        if plot:
            console.note(f"The plot is in {plot}.")
