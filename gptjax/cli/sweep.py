"""Train a config over a grid of settings. Run again, it does only what is left."""

import argparse
import dataclasses
import json
import shlex

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json, print_table
from gptjax.config.schema import key_types
from gptjax.system import console
from gptjax.system.errors import Error, require

EXAMPLE = "gptjax sweep --config=tiny --grid=optimizer.learning_rate=2e-3,8e-3 --grid=seed=0,1,2 --workdir=runs/rates"
ON_CPU = True  # The devices are the workers'.


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="KEY=V1,V2",
        help="a setting and its values; repeat it for more. Each entry of the config file's get_sweep() gets them all",
    )
    parser.add_argument("--workdir", required=True, metavar="DIR", help="a folder or gs:// path for the runs' folders")
    parser.add_argument("--index", type=int, metavar="I", help="train only this run, counting from 0")
    parser.add_argument(
        "--parallel",
        nargs="?",
        type=int,
        const=True,
        default=1,
        metavar="N",
        help="a run at a time on each TPU chip, GPU or CPU core, or N at a time (default: one, on all devices)",
    )
    parser.add_argument("--dry_run", action="store_true", help="check the configs, prepare the data, list the runs")


def parse_grid(axes: list[str]) -> dict[str, list]:
    grid, kinds = {}, key_types()
    for axis in axes:
        key, _, text = axis.partition("=")
        require(key not in grid, f"--grid names {key} twice. List all its values in one.")
        # Values that hold commas are lists, or are quoted. For a key that takes only text, a bracket is part of a name.
        is_json = text.startswith('"' if kinds.get(key) in (str, str | None) else ("[", '"'))
        try:
            grid[key] = json.loads(f"[{text}]") if is_json else [value.strip() for value in text.split(",")]
        except (ValueError, RecursionError):
            raise Error(f"--grid={axis} should be JSON values between commas, as in [1,2],[2,1].") from None
        require("" not in grid[key], f"--grid={axis} lacks a value. Write it as in --grid=seed=0,1,2.")
    return grid


def run(args: argparse.Namespace) -> int:
    from gptjax.config import ConfigFile

    file, grid = ConfigFile(args.config), parse_grid(args.grid)
    config, listed = file.load(args.overrides), file.sweep()
    require(args.parallel >= 1, f"--parallel={args.parallel} must be 1 or more.")
    options = {"index": args.index, "parallel": args.parallel, "dry_run": args.dry_run}

    from gptjax.research.results import shown
    from gptjax.research.sweep.workers import Stopped
    from gptjax.system.bucket import reaching

    try:
        with reaching(args.workdir):
            runs = gptjax.sweep(config, args.workdir, grid, listed, **options)
    except Stopped as stop:
        console.note("The sweep is stopped, and its runs are saved. The same command resumes.")
        return 128 + stop.signal_number
    if args.json:
        for each in runs:
            print_json(dataclasses.asdict(each))
    else:
        keys = list(dict.fromkeys(key for each in runs for key in each.overrides))
        rows = [
            [each.index, *(shown(each.overrides.get(key, "")) for key in keys), each.status]
            + ["" if loss is None else f"{loss:.4f}" for loss in (each.val_loss, each.val_bpb)]
            + [each.message if each.status == "finished" and each.message else ""]
            for each in runs
        ]
        print_table(["index", *keys, "status", "val_loss", "val_bpb", ""], rows)
        if not args.dry_run:
            console.note(f"To compare them: gptjax report --workdir={shlex.quote(args.workdir)}")
    if args.dry_run:
        return 0
    if any(each.status == "failed" for each in runs):
        return 1
    return gptjax.Outage.status if any(each.postponed for each in runs) else 0
