"""Measure a model's loss on a text, or its scores on lm-evaluation-harness tasks."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from gptjax.cli import flags
from gptjax.cli.output import print_json, print_table
from gptjax.system.errors import require

EXAMPLE = "gptjax eval --model=openai-community/gpt2 --data=test.txt --stride=512"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_dtype(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--data", metavar="SOURCE", help="a file, folder, glob, URL, named dataset or prepared folder")
    what.add_argument("--tasks", metavar="A,B", help="harness task names or YAML files, between commas")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="only this many tokens of --data, or examples of each task"
    )
    parser.add_argument(
        "--window", type=int, metavar="N", help="tokens seen at once (default: the context, up to 1024)"
    )
    parser.add_argument("--stride", type=int, metavar="N", help="how far the window slides (default: its whole width)")
    parser.add_argument("--text_field", metavar="NAME", help="the column of --data that holds the text")
    parser.add_argument(
        "--num_fewshot", type=int, metavar="N", help="solved examples before each of a task's (default: its own)"
    )


def run(args: argparse.Namespace) -> None:
    from gptjax.inference import load

    options = {key: getattr(args, key) for key in ("window", "stride", "text_field")}
    for key, value in options.items():
        require(args.tasks is None or value is None, f"--{key} goes with --data, not --tasks. Leave it out.")
    require(args.data is None or args.num_fewshot is None, "--num_fewshot goes with --tasks, not --data. Leave it out.")
    lm = load(args.model, checkpoint=args.checkpoint, quantize=args.quantize, dtype=args.dtype)
    if args.tasks is None:
        result = dataclasses.asdict(lm.evaluate(args.data, limit=args.limit, **options))
        if args.json:
            print_json(result)
        else:
            print_table(list(result), [[_rounded(value) for value in result.values()]])
        return
    tasks = [task.strip() for task in args.tasks.split(",") if task.strip()]
    results = lm.evaluate_tasks(tasks, limit=args.limit, num_fewshot=args.num_fewshot)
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
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else value
