"""Continue a prompt with a model."""

import argparse
import io
import itertools
import sys
from typing import Any

from gptjax.cli import flags, terminal
from gptjax.cli.output import print_json
from gptjax.cli.terminal import MOST_PROMPT_BYTES
from gptjax.system import console
from gptjax.system.errors import Error, require

EXAMPLE = 'gptjax sample --model=runs/tiny --prompt="def " --temperature=0.8 --top_k=40'
MOST_SAMPLES = 1_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_dtype(parser)
    parser.add_argument(
        "--prompt", metavar="TEXT", help="the text to continue; left out or -, it is read from stdin or asked for"
    )
    flags.add_sampling(parser, "sample", max_new_tokens=100, temperature=1.0)
    parser.add_argument(
        "--num_samples", type=int, default=1, metavar="N", help="continuations of each prompt (default: 1)"
    )


def run(args: argparse.Namespace) -> None:
    from gptjax.inference.language_model import load
    from gptjax.inference.options import check_options

    require(0 < args.num_samples <= MOST_SAMPLES, f"--num_samples={args.num_samples} must be 1 to {MOST_SAMPLES:,}.")
    check_options(**flags.sampling(args))  # Refuses bad values before a long load.
    lm = load(args.model, checkpoint=args.checkpoint, quantize=args.quantize, dtype=args.dtype)
    terminal.begin(lm)
    if args.prompt not in (None, "-"):
        _sample(lm, args.prompt, args)
    elif sys.stdin is None:
        raise Error("There is no --prompt, and stdin is closed. Give one of them.")
    elif sys.stdin.isatty():
        terminal.ask(
            "Type a prompt. Ctrl-C cuts a sample short, and Ctrl-D quits.", lambda line: _sample(lm, line, args)
        )
    else:
        _sample(lm, _read_stdin(), args)


def _sample(lm: Any, prompt: str, args: argparse.Namespace) -> None:
    options = flags.sampling(args)
    if args.num_samples == 1 and not args.json:
        pieces = lm.stream(prompt, **options)
        terminal.show(itertools.chain([prompt + next(pieces, "")], pieces))
        return
    for number, text in enumerate(lm.generate([prompt] * args.num_samples, **options)):
        if args.json:
            print_json({"prompt": prompt, "text": text})
        else:
            terminal.show(["\n---\n" if number else "", prompt + text])


def _read_stdin() -> str:
    """The text without a last line break, which `echo` and editors add."""
    from gptjax.data.sources.decoding import encoding_of

    content = sys.stdin.buffer.read(MOST_PROMPT_BYTES + 1)
    require(len(content) <= MOST_PROMPT_BYTES, f"The prompt is over {console.size(MOST_PROMPT_BYTES)}. Give its end.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding_of(content, "utf-8")).read().removesuffix("\n")
    except UnicodeError as error:
        raise Error(f"The prompt on stdin is not UTF-8 ({error}). Convert it, as with iconv.") from None
