"""Distils GPT-2 into a small model, and holds that against its twin, which reads the same batches without a teacher."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import gptjax
from experiments import study, wikitext
from experiments.distillation import extension  # noqa: F401

HELD_OUT = 0.1  # The last paragraphs, so that all but one of their articles are new to the student.
SEEDS = 3
LONGER = 3  # The twin's steps are cheap, so it is also given this many times as many.
STUDENT, TWIN, LONG_TWIN = "student", "twin", f"twin, {LONGER} times the steps"


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """For each kind of run, a record for each seed."""
    paragraphs = [" ".join(wikitext.sentences(each)) for each in wikitext.paragraphs(args.workdir)]
    paragraphs = paragraphs[: 200 if args.quick else None]
    cut = round(len(paragraphs) * (1 - HELD_OUT))
    texts = {"source": "\n".join(paragraphs[:cut]), "val_source": "\n".join(paragraphs[cut:])}
    data = {f"data.{key}": study.write_documents(args.workdir / f"{key}.jsonl", [text]) for key, text in texts.items()}

    own = [*data, "seed", "train.objective"]
    steps = study.load_config(args, data, own).train.steps
    kinds = {STUDENT: ("student", {}), TWIN: ("twin", {"train.objective": "next_token"})}
    if not args.quick:
        kinds[LONG_TWIN] = ("long-twin", {"train.objective": "next_token", "train.steps": LONGER * steps})
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in kinds}
    for seed in range(1 if args.quick else SEEDS):
        for name, (folder, settings) in kinds.items():
            config = study.load_config(args, data | settings | {"seed": seed})
            runs[name].append(train(config, args.workdir / f"{folder}-{seed}"))
    return {"runs": runs}


def train(config: Any, workdir: Path) -> dict[str, Any]:
    """A run's final loss, its metrics, and its CPU time over all the starts that it took to finish."""
    path = workdir.with_name(f"{workdir.name}.time.json")
    clock = json.loads(path.read_text()) if path.exists() else {"seconds": 0.0, "finished": False}
    start, finished = time.process_time(), False
    try:
        result = gptjax.train(config, workdir)
        finished = result.step == config.train.steps
    finally:
        if not clock["finished"]:
            clock = {"seconds": clock["seconds"] + time.process_time() - start, "finished": finished}
            path.write_text(json.dumps(clock))
    if not finished:
        raise gptjax.Error(f"The run in {workdir} is paused. Leave --config.train.stop_after out to go on.")
    metrics = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return {"val_loss": result.val_loss, "cpu_seconds": clock["seconds"], "metrics": metrics}


def difference(losses: list[float], baseline: list[float]) -> str:
    """The mean difference, paired by seed, with Student's 95% interval if there are several seeds."""
    paired = np.subtract(losses, baseline)
    interval = f" ± {stats.t.ppf(0.975, len(paired) - 1) * stats.sem(paired):.3f}" if len(paired) > 1 else ""
    return f"{paired.mean():+.3f}{interval}"


def curves(runs: list[dict[str, Any]], key: str) -> tuple[list[int], np.ndarray]:
    """The steps at which every seed logged `key`, and its values there, with a column for each seed."""
    values = [{line["step"]: line[key] for line in run["metrics"] if key in line} for run in runs]
    steps = sorted(set.intersection(*map(set, values)))
    return steps, np.array([[each[step] for each in values] for step in steps])


def show(results: dict[str, Any], figure: Any) -> None:
    runs = results["runs"]
    losses = {name: [run["val_loss"] for run in each] for name, each in runs.items()}
    seconds = {name: [run["cpu_seconds"] for run in each] for name, each in runs.items()}
    study.print_table(
        ["model", "validation loss, by seed", "mean", "minus the twin's (95% interval)", "CPU seconds a run"],
        [
            [
                name,
                ", ".join(map("{:.3f}".format, losses[name])),
                f"{np.mean(losses[name]):.3f}",
                "" if name == TWIN else difference(losses[name], losses[TWIN]),
                f"{np.mean(seconds[name]):.0f}",
            ]
            for name in runs
        ],
    )
    print(f"The student takes {np.sum(seconds[STUDENT]) / np.sum(seconds[TWIN]):.1f} times its twin's CPU time.")
    print(f"The teacher's loss on the logged batches is {curves(runs[STUDENT], 'teacher_loss')[1].mean():.2f}.")

    left, right = figure.subplots(1, 2)
    labels = {"student_loss": "student's loss", "teacher_loss": "teacher's loss", "divergence": "KL divergence"}
    for (key, label), style in zip(labels.items(), ("-", "--", ":"), strict=True):
        steps, values = curves(runs[STUDENT], key)
        left.plot(steps, values.mean(axis=1), style, color=study.BLUE if style == "-" else study.GREY, label=label)
    left.set(xlabel="Step", ylabel="Nats a training token, mean of the seeds", ylim=(0, None))
    left.legend(frameon=False)
    for name, colour, marker in zip(runs, (study.BLUE, study.ORANGE, study.ORANGE), "oo^", strict=False):
        right.plot(seconds[name], losses[name], marker, color=colour, fillstyle="none", label=name)
    right.set(xlabel="CPU seconds", ylabel="Validation loss, for each seed", xlim=(0, 1.1 * max(seconds[STUDENT])))
    right.legend()


if __name__ == "__main__":
    study.run(study.flags("distillation", __doc__), measure, show)
