"""Show what a config's model will cost, without building it."""

import argparse
import dataclasses

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import require

EXAMPLE = "gptjax plan --config=gpt2 --hardware=v5e-8 --price=9.6"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser, required=False)
    flags.add_minutes(parser)
    parser.add_argument("--hardware", metavar="H", help="such as v5e-8, v5p-128 or h100-8 (default: this machine)")
    parser.add_argument("--compile", action="store_true", help="ask the compiler, from the tpu or cuda-compile extra")
    parser.add_argument(
        "--mfu", type=float, metavar="SHARE", help="the share of peak FLOP/s, such as 0.4 (default: a range)"
    )
    parser.add_argument("--price", type=float, metavar="P", help="the price of an hour of all that hardware")
    parser.add_argument("--parameters", metavar="N", help="print a config of this size, such as 350M, like C or 125m")


def run(args: argparse.Namespace) -> None:
    timed = flags.config_for_minutes(args)
    require(
        args.config or args.parameters or timed,
        "Give --config to plan a run, or --parameters or --minutes to size one.",
    )
    require(not (timed and args.parameters), "--minutes and --parameters each decide the length. Leave one out.")
    base = args.config or timed or "125m"
    config, overrides, text = gptjax.load_config(base, args.overrides), {}, None
    if args.parameters:
        from gptjax.research.plan.sizing import config_file

        shape, count = gptjax.size_model(config, args.parameters)
        for key in sorted(args.overrides.keys() & shape.keys() - {"train.steps"}):
            console.warn(f"--parameters decides the shape, so {key} is {shape[key]}, not {args.overrides[key]}.")
        overrides = args.overrides | shape | {key: v for key, v in args.overrides.items() if key == "train.steps"}
        config, text = gptjax.load_config(base, overrides), config_file(base, overrides, count)
        if not args.json:
            print(text, end="")
            return
    plan = gptjax.plan(config, hardware=args.hardware, compile=args.compile, mfu=args.mfu, price=args.price)
    if args.json:
        print_json(dataclasses.asdict(plan) | ({"overrides": overrides, "config_file": text} if text else {}))
    else:
        print(plan)
