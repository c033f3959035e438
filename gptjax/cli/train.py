"""Train a model, or resume its run."""

import argparse
import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console

if TYPE_CHECKING:
    from gptjax.run.outcome import TrainResult

EXAMPLE = "gptjax train --config=tiny --config.data.source=novel.txt --workdir=runs/novel"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (default: runs/<config name>)")
    parser.add_argument("--profile", action="store_true", help="write a JAX trace of three steps")
    flags.add_hosts(parser)


def run(args: argparse.Namespace) -> int:
    from gptjax.config import ConfigFile

    file = ConfigFile(args.config)
    config = file.load(args.overrides)  # Before JAX starts, so that a mistake is reported at once.

    import jax

    gptjax.connect(args.coordinator, args.num_processes, args.process_id)
    if file.variant is None and "trial" in file.variants and jax.default_backend() == "cpu":
        console.note(
            "There is no accelerator here, so this is the short trial: the same model, on little data. "
            f"For the real recipe, use --config={args.config}:full."
        )
        file.variant = "trial"
        config = file.load(args.overrides)

    status = 0
    try:
        result = gptjax.train(config, args.workdir or file.default_workdir, profile=args.profile)
    except gptjax.Interrupted as interruption:
        result, status = interruption.result, 128 + interruption.signal_number
    if args.json:
        print_json(dataclasses.asdict(result))
    elif jax.process_index() == 0:
        from gptjax.research.inspection.closing import verdict

        diverged = None if status else verdict(result.workdir)
        with contextlib.suppress(OSError):  # The status is the run's, whether or not anyone is left to read this.
            print(console.printable(_summary(result) + (f"\n{diverged}" if diverged else "")), flush=True)
        if result.status == "finished" and not (status or diverged) and jax.process_count() == 1:
            _print_samples(config, result.workdir)
    return status


def _summary(result: "TrainResult") -> str:
    figures = {"loss": result.loss, "validation loss": result.val_loss}
    text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if value is not None)
    text = f"{result.status.capitalize()} at step {result.step:,}{': ' if text else ''}{text}"
    if result.val_bpb is not None:
        text += f" ({result.val_bpb:.4f} bits a byte)"
    advice = {
        "paused": " Run it without train.stop_after to go on.",
        "interrupted": " The same command resumes.",
    }
    return f"{text}.\nSaved in {result.workdir}.{advice.get(result.status, '')}"


def _print_samples(config: Any, workdir: str) -> None:
    if not config.train.sample_tokens:
        return
    from gptjax.inference.samples import sample_run

    try:
        for prompt, text in sample_run(workdir, config.train.sample_prompts, config.train.sample_tokens, config.seed):
            print(f"\n--- sample ---\n{console.printable(prompt + text)}", flush=True)
    except Exception as error:  # The run is safe, and must not look failed because its model is too large here.
        console.warn(f"no samples: {error}")
