"""Tokenize a config's data ahead of training."""

import argparse
import re

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import require

EXAMPLE = "gptjax prepare --config=125m --config.data.source='corpus/*.jsonl.gz' --out=prepared"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--out", metavar="DIR", help="a folder or gs:// path (default: the cache)")
    parser.add_argument("--shard", metavar="I/N", help="do part I, from 0, of the work of N processes")


def run(args: argparse.Namespace) -> None:
    shard = None
    if args.shard is not None:
        index, _, count = args.shard.partition("/")
        valid = re.fullmatch(r"\d{1,18}/\d{1,18}", args.shard) and int(index) < int(count)
        require(valid, f"--shard={args.shard} should be I/N with I from 0 to N-1, such as 0/4.")
        shard = int(index), int(count)
    corpus = gptjax.prepare(gptjax.load_config(args.config, args.overrides), args.out, shard)
    if args.json:
        print_json(corpus.summary() | corpus.account)
    else:
        print(console.printable(corpus.path))
