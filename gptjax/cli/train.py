"""Train a model, or resume its run."""

import argparse
import contextlib
import dataclasses
import json
import shlex
from typing import TYPE_CHECKING, Any

import gptjax
from gptjax.cli import flags
from gptjax.cli.output import print_json
from gptjax.system import console
from gptjax.system.errors import require

if TYPE_CHECKING:
    from gptjax.run.outcome import TrainResult
    from gptjax.run.rehearsal import DryRun

EXAMPLE = "gptjax train --minutes=10 --config.data.source=novel.txt --workdir=runs/novel"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser, required=False)
    flags.add_minutes(parser)
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="a folder or gs:// path (default: runs/<config name>); without --config, its run goes on to its end",
    )
    parser.add_argument("--restart", action="store_true", help="start afresh, and set the run that is there aside")
    parser.add_argument("--dry_run", action="store_true", help="show the settings, the data and what would happen")
    parser.add_argument("--profile", action="store_true", help="write a JAX trace of three steps")
    flags.add_hosts(parser)


def run(args: argparse.Namespace) -> int:
    timed = flags.config_for_minutes(args)
    if args.config is None and "train.branch_from" not in args.overrides:
        args.config = timed
    config, workdir = _from_file(args) if args.config is not None else _from_run(args)
    options: dict[str, Any] = {"restart": True} if args.restart else {}

    import jax

    if args.dry_run:
        plan = gptjax.dry_run(config, workdir, **options)
        if args.json:
            print_json(dataclasses.asdict(plan))
        elif jax.process_index() == 0:
            print(console.printable(_forecast(plan)))
        return 0
    status = 0
    try:
        result = gptjax.train(config, workdir, profile=args.profile, **options)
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
            _suggest_use(result.workdir)
    return status


def _from_file(args: argparse.Namespace) -> tuple[Any, str]:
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
    return config, args.workdir or file.default_workdir


def _from_run(args: argparse.Namespace) -> tuple[Any, str]:
    require(
        args.workdir,
        "A branch needs a folder of its own. Give --workdir."
        if "train.branch_from" in args.overrides
        else "Give --minutes or --config to start a run, or --workdir to resume one. "
        "`gptjax configs` lists the shipped configs.",
    )
    gptjax.connect(args.coordinator, args.num_processes, args.process_id)
    return gptjax.stored_config(args.workdir, args.overrides), args.workdir


def _forecast(plan: "DryRun") -> str:
    from gptjax.config import flatten

    settings = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in flatten(plan.config).items()]
    data = (
        "Data: {train_tokens:,} training and {val_tokens:,} validation tokens, of a vocabulary of {vocab_size:,}, "
        "in {path}. The run makes {epochs:.2f} epochs of them."
    ).format_map(plan.data)
    begin = f"resume from step {plan.step:,}" if plan.step else "start"
    if not plan.step and (weights := plan.config["train"]["init_from"]):
        begin = f"start from the weights of {weights}"
    if plan.branch_from:
        begin = f"branch from step {plan.step:,} of {plan.branch_from}"
    if plan.set_aside:
        begin = f"restart: set the old run aside in {plan.set_aside}, {begin}"
    outcome = (
        f"This would {begin}, and train {plan.parameters:,} parameters to step {plan.last_step:,} in {plan.workdir}."
    )
    if plan.action == "nothing":
        outcome = f"There is nothing left to train: the run in {plan.workdir} is at step {plan.step:,}."
    return "\n".join([*settings, "", data, outcome, "Nothing was written in the work directory."])


def _summary(result: "TrainResult") -> str:
    from gptjax.run.resume import resuming

    figures = {"loss": result.loss, "validation loss": result.val_loss}
    text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if value is not None)
    text = f"{result.status.capitalize()} at step {result.step:,}{': ' if text else ''}{text}"
    if result.val_bpb is not None:
        text += f" ({result.val_bpb:.4f} bits a byte)"
    advice = {
        "paused": f" To go on to the end: {resuming(result.workdir)}",
        "interrupted": f" To resume: {resuming(result.workdir)}",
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


def _suggest_use(workdir: str) -> None:
    from gptjax.data import load_tokenizer

    with contextlib.suppress(gptjax.Error):  # The run is safe.
        model = shlex.quote(f"--model={workdir}")
        if load_tokenizer(workdir).conventions.chat_template:
            console.note(f"To talk to it: gptjax chat {model}")
        else:
            console.note(f'\nTo continue a text of your own: gptjax sample {model} --prompt="..."')
