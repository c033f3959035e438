"""Write a model's weights and tokenizer to a folder, for gptjax or for transformers."""

import argparse

from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console

EXAMPLE = "gptjax export --model=runs/tiny --out=exports/tiny --format=hf"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=["gptjax", "hf"], default="gptjax", help="hf is for transformers")


def run(args: argparse.Namespace) -> None:
    from gptjax.storage.models import export_model, open_model

    export = export_model(open_model(args.model, args.checkpoint).quantized(args.quantize), args.out, args.format)
    if args.json:
        print_json(export._asdict())
    else:
        print(console.printable(f"Wrote {console.size(export.bytes)} to {export.path}"))
        if args.format == "hf":
            console.note("Load it with AutoModelForCausalLM and AutoTokenizer, from transformers 5.27 or later.")
