"""Talk to a model that has a chat template."""

import argparse
import codecs
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from gptjax.cli import flags, terminal
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import Error, require

EXAMPLE = 'gptjax chat --model=HuggingFaceTB/SmolLM2-135M-Instruct --system="Answer briefly."'


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\nIf stdin is not a terminal, each of its lines is a turn."
    flags.add_model(parser)
    flags.add_dtype(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message (default: the template's own, if any)")
    flags.add_sampling(parser, "reply", max_new_tokens=512, temperature=0.2)


def run(args: argparse.Namespace) -> int:
    from gptjax.inference.conversation import require_chat
    from gptjax.inference.language_model import LanguageModel
    from gptjax.inference.options import check_options
    from gptjax.storage.models import open_model

    check_options(**flags.sampling(args))  # All that can be refused is, before a long load.
    stored = open_model(args.model, args.checkpoint)
    require_chat(stored.tokenizer, stored.config.context_length, args.system)
    lm = LanguageModel(stored.quantized(args.quantize), args.dtype)
    del stored  # It may hold the weights as they were read.
    terminal.begin(lm)
    answer = functools.partial(_answer, lm.conversation(args.system), args)
    if sys.stdin.isatty():
        terminal.ask("Type a message. Ctrl-C cuts a reply short, and Ctrl-D quits.", answer)
        return 0
    status = 0
    for number, line in enumerate(_lines(), 1):
        try:
            answer(line.removesuffix("\r"))
        except Error as error:
            console.note(f"Error: Line {number:,} is left out. {error}")
            status = error.status
    return status


def _answer(conversation: Any, args: argparse.Namespace, line: str) -> None:
    from gptjax.data.sources.decoding import is_unicode

    if not line.strip():
        return
    require(is_unicode(line), "The message is not UTF-8. Convert it, as with iconv.")
    pieces = conversation.stream(line, **flags.sampling(args))
    if args.json:
        print_json({"prompt": line, "text": "".join(pieces)})
    else:
        terminal.show(pieces)
    if conversation.cut == "context":
        console.note("The reply was cut where the model's context ends.")
    elif conversation.cut:
        console.note(f"The reply was cut at --max_new_tokens={args.max_new_tokens}.")


def _lines() -> Iterator[str]:
    """Each as soon as it is whole, so that a program can wait for the reply before it writes the next."""
    from gptjax.data.sources.decoding import encoding_of

    chunks: Iterator[bytes] = iter(sys.stdin.buffer.read1, b"")  # type: ignore[union-attr]
    first, rest, most = next(chunks, b""), "", terminal.MOST_PROMPT_BYTES
    try:
        for text in codecs.iterdecode(itertools.chain([first], chunks), encoding_of(first, "utf-8"), "surrogateescape"):
            *lines, rest = (rest + text).split("\n")
            yield from lines
            require(len(rest) <= most, f"A line on stdin is over {console.size(most)}. Give one message a line.")
    except UnicodeError as error:
        raise Error(f"The text on stdin is damaged ({error}). Save it again, as UTF-8.") from None
    yield rest
