"""List the shipped configs, or print one as a file to edit."""

import argparse

import gptjax
from gptjax.cli.output import print_json, print_table
from gptjax.system import console

EXAMPLE = "gptjax configs shakespeare > mine.py"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the config to print, with an optional :variant")


def run(args: argparse.Namespace) -> None:
    found = gptjax.list_configs(args.name)
    if args.json:
        for config in found:
            print_json(vars(config))
    elif args.name:
        print(found[0].text, end="")
    else:
        rows = [(config.name, ", ".join(config.variants), config.description) for config in found]
        print_table(["config", "variants", "what it is"], rows)
        console.note("\nTrain one with `gptjax --config=NAME`. `gptjax configs NAME > mine.py` gives a file to edit.")
