"""What the studies share: their flags and config, downloads, intervals, and how a result is shown and kept."""

import argparse
import hashlib
import json
import math
import os
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import gptjax

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"


def flags(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m experiments.{name}",
        description=description,
        epilog="--config.KEY=VALUE changes a setting. Stopped, the same command resumes.",
        allow_abbrev=False,
    )
    parser.add_argument("--quick", action="store_true", help="a small version, which shows only that it works")
    parser.add_argument("--workdir", type=Path, help=f"for runs, results.json and plot.png (default: runs/{name})")
    parser.set_defaults(name=name)
    return parser


def run(parser: argparse.ArgumentParser, measure: Callable[[Any], dict], show: Callable[[dict, Any], None]) -> None:
    """Calls `measure(args)`, then `show(results, figure)`, and keeps the results and the figure."""
    args, rest = parser.parse_known_args()
    if unknown := [flag for flag in rest if not (flag.startswith("--config.") and "=" in flag)]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.overrides = dict(flag.removeprefix("--config.").split("=", 1) for flag in rest)
    args.workdir = (args.workdir or Path("runs", args.name + "-quick" * args.quick)).expanduser().absolute()
    from matplotlib.figure import Figure

    gptjax.configure()
    try:
        args.workdir.mkdir(parents=True, exist_ok=True)
        results = measure(args)
    except (gptjax.Error, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command resumes.\n")
    (args.workdir / "results.json").write_text(json.dumps({"format_version": 1, **results}, indent=1) + "\n")
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    show(results, figure)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.workdir / "plot.png", dpi=100)
    print(f"Wrote results.json and plot.png in {args.workdir}; {time.process_time():.0f} s of CPU.", file=sys.stderr)


def load_config(args: argparse.Namespace, settings: dict[str, Any] | None = None, own: Iterable[str] = ()) -> Any:
    """The study's config.py, then the user's overrides, then `settings`. The user may not set the study's `own`."""
    if taken := sorted(args.overrides.keys() & set(own)):
        raise gptjax.Error(f"The study sets {taken[0]} itself. Leave --config.{taken[0]} out.")
    path = Path(__file__).parent / args.name / "config.py"
    return gptjax.load_config(f"{path}:{'quick' if args.quick else 'full'}", args.overrides | (settings or {}))


def saved_steps(config: Any) -> list[int]:
    """The steps that a finished run saved, of those that it still keeps."""
    every, last = config.train.checkpoint_every or config.train.steps, config.train.steps
    return [*range(every, last, every), last][-config.train.keep_checkpoints :]


def write_documents(path: Path, texts: Iterable[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def provided(name: str) -> Path | None:
    """The file of this name in the folder that GPTJAX_DATA names, if there is one."""
    folder = os.environ.get("GPTJAX_DATA")
    return path if folder and (path := Path(folder, name).expanduser()).is_file() else None


def download(url: str, path: Path, sha256: str | None = None) -> Path:
    if not path.exists():
        print(f"Downloading {url}", file=sys.stderr)
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise gptjax.Error(f"Cannot download {url} ({error}). Fetch it some other way, to {path}.") from None
        if sha256 and hashlib.sha256(content).hexdigest() != sha256:
            raise gptjax.Error(f"{url} is not the file that the study used. To use it anyway, save it as {path}.")
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").replace(path)
    return path


def wilson(right: int, of: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    z = 1.96
    centre, half = right + z * z / 2, z * math.sqrt(right * (of - right) / of + z * z / 4)
    return max(0, (centre - half) / (of + z * z)), (centre + half) / (of + z * z)


def share(right: int, of: int) -> str:
    return "{:.1f}% ({:.1f} to {:.1f})".format(*(100 * x for x in (right / of, *wilson(right, of)))) if of else ""


def plot_shares(axes: Any, counts: dict[int, tuple[int, int]], colour: str, label: str) -> None:
    """A line in its 95% band, from how many were right, and of how many, at each step."""
    axes.plot(list(counts), [right / of for right, of in counts.values()], "o-", color=colour, label=label)
    low, high = zip(*(wilson(*count) for count in counts.values()), strict=True)
    axes.fill_between(list(counts), low, high, color=colour, alpha=0.15, linewidth=0)
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.3g}%")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, for a README."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
