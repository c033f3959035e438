"""What `sample` and `chat` share: showing a model's text as it comes, and asking a person for the next prompt."""

import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

from gptjax.system import console
from gptjax.system.errors import Error

MOST_PROMPT_BYTES = 16_000_000


def begin(lm: Any) -> None:
    if advice := ", ".join(f"{key}={value!r}" for key, value in lm.sampling_advice.items()):
        console.note(f"The model's generation config has {advice}. Here, only this command's flags apply.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the locale cannot.


def show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(console.printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def ask(greeting: str, answer: Callable[[str], None]) -> None:
    """Until Ctrl-D. Neither Ctrl-C nor a mistake ends it."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives input() editing and a history.
    console.note(greeting)
    while True:
        try:
            answer(input("> " if sys.stdout.isatty() else ""))
        except EOFError:
            console.note("")
            return
        except KeyboardInterrupt:
            console.note("")
        except UnicodeDecodeError as error:
            console.note(f"Error: That line is not {error.encoding}. Type it again, or set the terminal's encoding.")
        except Error as error:
            console.note(f"Error: {error}")
