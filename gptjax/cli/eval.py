"""Measure a model's loss on a text, or its scores on lm-evaluation-harness tasks."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from gptjax.cli import flags
from gptjax.cli.output import print_json, print_table
from gptjax.config.data import PACKINGS, SOURCE_KEYS, DataConfig
from gptjax.system import console
from gptjax.system.errors import require

EXAMPLE = "gptjax eval --model=openai-community/gpt2 --data=test.txt --stride=512"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the activations, and the weights unless they are int8 (default: float32; on prepared data, as the "
        "run computed)",
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--data", metavar="SOURCE", help="a file, folder, glob, URL, named dataset or prepared folder")
    what.add_argument("--tasks", metavar="A,B", help="harness task names or YAML files, between commas")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="only this many tokens of --data, or examples of each task"
    )
    parser.add_argument(
        "--window", type=int, metavar="N", help="tokens seen at once (default: the run's own, or else the context)"
    )
    parser.add_argument("--stride", type=int, metavar="N", help="how far the window slides (default: its whole width)")
    parser.add_argument(
        "--document_masks",
        action=argparse.BooleanOptionalAction,
        help="keep prepared documents from seeing one another (default: as the run did)",
    )
    parser.add_argument("--packing", choices=PACKINGS, help="of prepared examples (default: as the run did)")
    parser.add_argument(
        "--num_fewshot", type=int, metavar="N", help="solved examples before each of a task's (default: its own)"
    )
    reading = parser.add_argument_group("how --data is read (each is the data setting of that name: see docs/files.md)")
    for key in SOURCE_KEYS:
        # Messages spell these as `prepare` takes them.
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if type(getattr(DataConfig, key)) is bool else {}
        reading.add_argument(f"--{key}", f"--config.data.{key}", metavar="BOOL" if switch else "VALUE", **switch)


def run(args: argparse.Namespace) -> None:
    from gptjax.inference import load

    keys = ("stride", "document_masks", "packing", *SOURCE_KEYS)
    options = {key: value for key in keys if (value := getattr(args, key)) is not None}
    for key in options:
        require(args.tasks is None, f"--{key} goes with --data, not --tasks. Leave it out.")
    require(args.data is None or args.num_fewshot is None, "--num_fewshot goes with --tasks, not --data. Leave it out.")
    lm = load(args.model, checkpoint=args.checkpoint, quantize=args.quantize, dtype=args.dtype or "float32")
    if args.tasks is None:
        result = dataclasses.asdict(
            lm.evaluate(args.data, limit=args.limit, window=args.window, dtype=args.dtype, **options)
        )
        if args.json:
            print_json(result)
        else:
            shown = {name: _rounded(value) for name, value in result.items() if value is not None and name != "notes"}
            print_table(list(shown), [list(shown.values())])
        for note in result["notes"]:
            console.note(note)
        return
    tasks = [task.strip() for task in args.tasks.split(",") if task.strip()]
    results = lm.evaluate_tasks(tasks, limit=args.limit, num_fewshot=args.num_fewshot, window=args.window)
    console.note(f"The model scored with a window of {args.window or lm.window:,} tokens.")
    if args.json:
        for task, metrics in results.items():
            print_json({"task": task, **metrics})
    else:
        rows = [row for task, metrics in results.items() for row in _rows(task, metrics)]
        print_table(["task", "examples", "metric", "value", "stderr"], rows)


def _rows(task: str, metrics: dict[str, Any]) -> Iterator[list[Any]]:
    for name, value in metrics.items():
        metric, comma, filter_name = name.partition(",")
        if name != "examples" and not metric.endswith("_stderr"):
            stderr = metrics.get(f"{metric}_stderr{comma}{filter_name}")
            yield [task, metrics.get("examples", ""), name, _rounded(value), _rounded(stderr)]


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(_rounded(each) or "none" for each in value)
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else value
