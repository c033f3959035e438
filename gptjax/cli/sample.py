"""Continue a prompt with a model."""

import argparse
import contextlib
import importlib
import io
import sys
from typing import Any

from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import Error, require

EXAMPLE = 'gptjax sample --model=runs/tiny --prompt="def " --temperature=0.8 --top_k=40'
MOST_SAMPLES = 1_000_000
MOST_PROMPT_BYTES = 16_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_dtype(parser)
    parser.add_argument(
        "--prompt", metavar="TEXT", help="the text to continue; left out or -, it is read from stdin or asked for"
    )
    parser.add_argument(
        "--max_new_tokens", type=int, default=100, metavar="N", help="the longest continuation (default: 100)"
    )
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument("--top_k", type=int, metavar="K", help="draw from only this many of the likeliest tokens")
    parser.add_argument(
        "--top_p", type=float, metavar="P", help="draw from only the likeliest tokens that have this probability"
    )
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end a sample before this text; may be repeated"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes samples repeatable; without it, each run differs")
    parser.add_argument(
        "--num_samples", type=int, default=1, metavar="N", help="continuations of each prompt (default: 1)"
    )


def run(args: argparse.Namespace) -> None:
    from gptjax.inference.language_model import check_options, load

    require(0 < args.num_samples <= MOST_SAMPLES, f"--num_samples={args.num_samples} must be 1 to {MOST_SAMPLES:,}.")
    check_options(**_options(args))  # Refuses bad values before a long load.
    lm = load(args.model, checkpoint=args.checkpoint, quantize=args.quantize, dtype=args.dtype)
    if advice := ", ".join(f"{key}={value!r}" for key, value in lm.sampling_advice.items()):
        console.note(f"The model's generation config has {advice}. Here, only this command's flags apply.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the locale cannot.
    if args.prompt not in (None, "-"):
        _sample(lm, args.prompt, args)
    elif sys.stdin is None:
        raise Error("There is no --prompt, and stdin is closed. Give one of them.")
    elif sys.stdin.isatty():
        _converse(lm, args)
    else:
        _sample(lm, _read_stdin(), args)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ("max_new_tokens", "temperature", "top_k", "top_p", "stop", "seed")}


def _sample(lm: Any, prompt: str, args: argparse.Namespace) -> None:
    options = _options(args)
    show = console.printable if sys.stdout.isatty() else str
    if args.num_samples == 1 and not args.json:
        pieces = lm.stream(prompt, **options)
        print(show(prompt + next(pieces, "")), end="", flush=True)
        for piece in pieces:
            print(show(piece), end="", flush=True)
        print()
        return
    for number, text in enumerate(lm.generate([prompt] * args.num_samples, **options)):
        if args.json:
            print_json({"prompt": prompt, "text": text})
        else:
            print(("\n---\n" if number else "") + show(prompt + text))


def _read_stdin() -> str:
    """The text without a last line break, which `echo` and editors add."""
    from gptjax.data.sources.decoding import encoding_of

    content = sys.stdin.buffer.read(MOST_PROMPT_BYTES + 1)
    require(len(content) <= MOST_PROMPT_BYTES, f"The prompt is over {console.size(MOST_PROMPT_BYTES)}. Give its end.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding_of(content, "utf-8")).read().removesuffix("\n")
    except UnicodeError as error:
        raise Error(f"The prompt on stdin is not UTF-8 ({error}). Convert it, as with iconv.") from None


def _converse(lm: Any, args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives input() editing and a history.
    console.note("Type a prompt. Ctrl-C cuts a sample short, and Ctrl-D quits.")
    while True:
        try:
            _sample(lm, input("> " if sys.stdout.isatty() else ""), args)
        except EOFError:
            console.note("")
            return
        except KeyboardInterrupt:
            console.note("")
        except Error as error:
            console.note(f"Error: {error}")
