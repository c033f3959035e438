"""The flags that several commands share."""

import argparse
from typing import Any

from gptjax.config.limits import RANGES
from gptjax.system.errors import require


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="C",
        help="a config file or a shipped config's name, with an optional :variant; "
        "--config.KEY=VALUE changes one setting",
    )
    parser.set_defaults(overrides={})  # main.py fills it, since argparse cannot take open-ended flags.


def add_minutes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes",
        metavar="N",
        help="choose the model's size and the run's length to take so long in all; with a --config of a fixed size, "
        "only the length",
    )


def config_for_minutes(args: argparse.Namespace) -> str | None:
    """Turns `--minutes` into its setting. Returns the config that goes with it, unless another is named."""
    if args.minutes is None:
        return None
    require("train.minutes" not in args.overrides, "--minutes is --config.train.minutes. Leave one of them out.")
    args.overrides["train.minutes"] = args.minutes
    return "finetune" if "train.init_from" in args.overrides else "modern"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="M",
        help="a work directory or its checkpoint (DIR@STEP, DIR@best), an export, a Hugging Face folder or a Hub name",
    )
    parser.add_argument(
        "--checkpoint",
        default="latest",
        metavar="STEP",
        help="of a work directory: latest, best or a step (default: latest)",
    )
    parser.add_argument("--quantize", choices=["int8"], help="round the weights to a quarter of their size")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the activations, the cache, and the weights unless they are int8 (default: float32)",
    )


def add_sampling(parser: argparse.ArgumentParser, text: str, max_new_tokens: int, temperature: float) -> None:
    """`text` is what the command calls one that the model writes."""
    add = parser.add_argument
    add(
        "--max_new_tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help=f"the longest {text} (default: %(default)s)",
    )
    add("--temperature", type=float, default=temperature, metavar="T", help="0 is greedy (default: %(default)g)")
    add("--top_k", type=int, metavar="K", help="draw from only this many of the likeliest tokens")
    add("--top_p", type=float, metavar="P", help="draw from only the likeliest tokens that have this probability")
    add(
        "--repetition_penalty",
        type=float,
        default=1.0,
        metavar="R",
        help="makes tokens that have occurred less likely; try 1.2 if the model loops (default: 1, none)",
    )
    add("--stop", action="append", metavar="TEXT", help=f"end a {text} before this text; may be repeated")
    add("--seed", type=int, metavar="N", help=f"makes each {text} repeatable; without it, each run differs")


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Those flags as options of `generate`."""
    keys = "max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop", "seed"
    return {key: getattr(args, key) for key in keys}


def add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many hosts (found without flags on Cloud TPU and Slurm)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=process_count, metavar="N", help="how many processes there are")
    group.add_argument("--process_id", type=int, metavar="I", help="which one this is, from 0")


def process_count(text: str) -> int:
    RANGES["mesh.data"].require("--num_processes", int(text))
    return int(text)
