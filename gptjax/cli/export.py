"""Write a model's weights and tokenizer for gptjax, transformers, peft or llama.cpp."""

import argparse
import shlex

from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console

EXAMPLE = "gptjax export --model=runs/tiny --out=tiny.gguf --format=gguf --quantize=int8"
FORMATS = {
    "gptjax": "the default",
    "hf": "for transformers",
    "gguf": "for llama.cpp",
    "peft": "a LoRA run's adapter alone",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--out", required=True, metavar="PATH", help="a new or empty folder; for gguf, a new file")
    uses = ", ".join(f"{name} is {use}" for name, use in FORMATS.items())
    parser.add_argument("--format", choices=list(FORMATS), default="gptjax", help=uses)


def run(args: argparse.Namespace) -> None:
    from gptjax.storage.models import export_model, open_model
    from gptjax.system.files import as_path, is_remote

    model = open_model(args.model, args.checkpoint)
    export = export_model(model, args.out, args.format, args.quantize)
    if args.json:
        print_json(export._asdict())
        return
    print(console.printable(f"Wrote {console.size(export.bytes)} to {export.path}"))
    if args.format == "hf":
        console.note("Load it with AutoModelForCausalLM and AutoTokenizer, from transformers 5.27 or later.")
    if args.format == "peft":
        console.note("Load it with peft's PeftModel.from_pretrained, onto the base model.")
    if args.format == "gguf":
        path = as_path(export.path)
        first, file = ("Download it, and run", path.name) if is_remote(path) else ("Run", export.path)
        if model.tokenizer.conventions.chat_template:
            command = shlex.join(["llama-cli", "-m", file])
        else:
            known = getattr(model.tokenizer, "characters", "The")  # llama.cpp aborts at any other.
            prompt, count = "The" if set("The") <= set(known) else known[-1], min(50, model.config.context_length // 2)
            command = shlex.join(["llama-completion", "-m", file, "-p", prompt, "-n", str(count)])
        console.note(f"{first} it in llama.cpp: {command}")
