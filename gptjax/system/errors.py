"""The exceptions for what a user can put right, or wait out."""

import difflib
import numbers
from collections.abc import Iterable


class Error(Exception):
    """A user's mistake. The message names the cause and the fix."""

    status = 2


class Outage(Error):
    """A failure that may pass by itself, such as a bucket's or the network's. The same command can be run again."""

    status = 75  # EX_TEMPFAIL.


def exit_status(error: BaseException) -> int:
    """Launchers restart on an outage's, and stop on a mistake's."""
    return error.status if isinstance(error, Error) else 2 if isinstance(error, OSError) else 1


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    require(value in choices, f"{key}={value!r} is unknown. Choose one of: {', '.join(choices)}.")


def require_count(key: str, value: object, least: int = 1) -> None:
    whole = isinstance(value, numbers.Integral) and int(value) >= least
    require(whole, f"{key}={value} must be a whole number, {least} or more.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, naming the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
