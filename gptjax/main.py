"""The command line: flags in, text out. Nothing here imports JAX, so that --help answers at once."""

import argparse
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from gptjax import __version__
from gptjax.config import extensions
from gptjax.system import clock, console
from gptjax.system.errors import Error, did_you_mean, exit_status

COMMANDS = (
    *("train", "inspect", "configs", "prepare", "plan", "sample", "chat"),
    *("eval", "export", "sweep", "report", "fit", "check"),
)
_OVERRIDE = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{self.prog} --help`.")


def _parser(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"gptjax.cli.{name}")
    parser = _Parser(
        prog=f"gptjax {name}",
        description=command.__doc__,
        epilog=f"example:\n  {command.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_flags(parser)
    parser.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="FILE", help="run a file of extensions first"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout, one object a line")
    parser.set_defaults(run=command.run, on_cpu=getattr(command, "ON_CPU", False))
    return parser


def _overview() -> str:
    lines = [f"  {name:8} {importlib.import_module(f'gptjax.cli.{name}').__doc__}" for name in COMMANDS]
    usage = "usage: gptjax [COMMAND] FLAGS\n\ncommands (train is the default):"
    return "\n".join([usage, *lines, "\n`gptjax COMMAND --help` shows its flags. To begin: gptjax --minutes=2"])


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    name, flags = ("train", arguments) if arguments[0].startswith("-") else (arguments[0], arguments[1:])
    if name not in COMMANDS:
        raise Error(f"There is no command {name}.{did_you_mean(name, COMMANDS)} See `gptjax --help`.")
    parser = _parser(name)
    overrides, rest, remaining = {}, [], iter(flags)
    for flag in remaining:
        if flag.startswith(_OVERRIDE) and parser.get_default("overrides") is not None:
            key, equals, value = flag.removeprefix(_OVERRIDE).partition("=")
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise Error(f"{flag} needs a value, as in {flag}=VALUE.")
            overrides[key] = value
        else:
            rest.append(flag)
    args, unknown = parser.parse_known_args(rest)
    if unknown:
        flag = unknown[0].partition("=")[0]
        parser.error(f"{flag} is not a flag of {name}.{did_you_mean(flag, parser._option_string_actions)}")
    args.overrides, args.command = overrides, name
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"gptjax {__version__}" if "--version" in arguments else _overview())
        return 0
    try:
        args = parse(arguments)
        from gptjax.system.runtime import configure, stay_on_cpu

        configure(allocator=args.command != "prepare")
        if args.on_cpu:
            stay_on_cpu()
        for path in args.imports:
            extensions.import_file(path)
        return args.run(args) or 0
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 141
    except (Error, OSError) as error:
        console.say("\n".join([f"Error: {_message(error)}", *getattr(error, "__notes__", ())]))
        return exit_status(error)
    except KeyboardInterrupt:
        return 130


def _message(error: Error | OSError) -> str:
    if not isinstance(error, OSError):
        return str(error)
    place = f" ({error.filename})" if error.filename else ""
    return f"{error.strerror or error}{place}. Check the path, its permissions and the free space there."


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    # After a failed save or restore, which is reported, each of Orbax's other transfers ends this way.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _to_nowhere(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


def run() -> NoReturn:
    """The program's entry point."""
    clock.start()
    sys.unraisablehook = _report_unraisable
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)  # Those that had not begun.
    if "--json" in sys.argv and not sys.stdout:
        console.say("Error: --json prints on stdout, which is closed. Send it to a file, or to /dev/null.")
        sys.exit(Error.status)
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if not getattr(sys, name):  # The next file opened would take its number, and get what libraries print.
            _to_nowhere(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    if "--json" in sys.argv:  # Native libraries, such as Gloo, write to descriptor 1. They get stderr.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    try:
        status = main()
    except Exception:
        console.say(traceback.format_exc().rstrip())
        status = 1
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again, and exit with a status of its own.
            _to_nowhere(stream.fileno())
    if status in (1, 2, 75, 130) and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)  # A normal exit would wait for the other hosts, while they wait for this one in a collective.
    sys.exit(status)


if __name__ == "__main__":
    run()
