"""Traces a run that goes wrong to a layer and saves it by a branch; then finds planted junk from its spike."""

import argparse
import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

import gptjax
from experiments import study, wikitext
from gptjax.data import TrainLoader

HIGH_RATE, SEEDS, HELD_OUT, JUNK_SHARE = 0.2, 4, 0.05, 0.005
AFTER = 20  # Steps that are followed after each one with junk.
FIXES = {"qk_norm": {"model.qk_norm": True}, "slower": {"optimizer.learning_rate": HIGH_RATE / 40}}
NAMES = {"trunk": "the trunk", "qk_norm": "branch: QK-norm", "slower": "branch: 1/40 of the rate"}
OWN = ("data.source", "data.val_source", "seed", "model.qk_norm", "optimizer.clip_norm", "train.skip_spikes")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    paragraphs = wikitext.paragraphs(args.workdir)[: 150 if args.quick else None]
    cut = round(len(paragraphs) * (1 - HELD_OUT))
    spoiled, planted = with_junk(paragraphs[:cut])
    texts = {"clean": paragraphs[:cut], "junk": spoiled, "held_out": paragraphs[cut:]}
    files = {name: study.write_documents(args.workdir / f"{name}.jsonl", each) for name, each in texts.items()}
    data = {"data.source": files["clean"], "data.val_source": files["held_out"]}
    return {"rate": too_fast(args, data), "junk": junk(args, data, files["junk"]) | {"planted": planted}}


def with_junk(paragraphs: list[str]) -> tuple[list[str], list[int]]:
    """Base85 over a stretch in the middle, byte for byte, so that all other rows of every batch stay as they were."""
    spoiled, random, end = list(paragraphs), np.random.default_rng(0), len(paragraphs) // 2
    left = JUNK_SHARE * sum(map(len, paragraphs))
    while left > 0:
        size = len(paragraphs[end].encode())
        spoiled[end], left, end = base64.b85encode(random.bytes(size)).decode()[:size], left - size, end + 1
    return spoiled, [len(paragraphs) // 2 + 1, end]  # The first and the last, counting from 1.


def too_fast(args: argparse.Namespace, data: dict[str, str]) -> dict[str, Any]:
    config, folder = study.load_config(args, data, OWN), args.workdir / "rate"
    config.optimizer.update(learning_rate=HIGH_RATE, warmup_steps=config.train.steps // 2)
    config.train.update(diagnostics_every=config.train.log_every, keep_every=config.train.eval_every)
    gptjax.train(config, folder / "trunk")

    state = gptjax.inspect(folder / "trunk")
    if not (alarm := next((each for each in state.warnings if each.kind == "attention"), None)):
        raise gptjax.Error("With these settings the attention logits do not grow, so there is nothing to study.")
    logits_L = gptjax.inspect(folder / "trunk", alarm.step).metrics["layers"]["attention_logit_max"]
    step = max((kept for kept in state.checkpoints if kept < alarm.step), default=state.checkpoints[0])
    for name, fix in FIXES.items():
        settings = fix | {"train.branch_from": f"{folder / 'trunk'}@{step}"}
        gptjax.train(gptjax.stored_config(folder / name, settings), folder / name)
    runs = {name: course(folder / name) for name in NAMES}
    return {"alarm": alarm.step, "layer": int(np.argmax(logits_L)), "logits": logits_L, "step": step, "runs": runs}


def course(workdir: Path) -> dict[str, Any]:
    lines = metrics(workdir)
    return {
        "val_loss": [(line["step"], line["val_loss"]) for line in lines if "val_loss" in line],
        "logit": [(line["step"], max(line["layers"]["attention_logit_max"])) for line in lines if "layers" in line],
        "warnings": [warning.text for warning in gptjax.inspect(workdir).warnings],
    }


def junk(args: argparse.Namespace, data: dict[str, str], spoiled: str) -> dict[str, Any]:
    config = study.load_config(args, data | {"train.eval_every": 0, "train.log_every": 1}, OWN)
    cases = {"clean": {}, "junk": {"data.source": spoiled}, "skipped": {"data.source": spoiled, "train.skip_spikes": 6}}
    clips, seeds = ([0.0], 1) if args.quick else ([1.0, 0.0], SEEDS)
    grid = {"optimizer.clip_norm": clips, "seed": range(seeds)}
    swept = {name: gptjax.sweep(config, args.workdir / "junk", grid, [case]) for name, case in cases.items()}
    if failed := [run for runs in swept.values() for run in runs if run.status != "finished"]:
        raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")

    watched = swept["junk"][0].workdir
    if not (spike := next((each for each in gptjax.inspect(watched).warnings if each.kind == "spike"), None)):
        raise gptjax.Error("With these settings the junk makes no spike, so there is nothing to study.")
    odd = min(gptjax.inspect(watched, spike.step).rows, key=lambda row: row.text.count(" "))
    skips = [[line["step"] for line in metrics(run.workdir) if line.get("skipped")] for run in swept["skipped"]]
    spoilt = [steps_with_junk(*pair) for pair in zip(swept["clean"], swept["junk"], strict=True)]
    return {
        "warning": spike.text,
        "row": {"row": odd.row, "text": odd.text, "found_in": odd.found_in},
        "clips": clips,
        "val_losses": {name: [run.val_loss for run in runs] for name, runs in swept.items()},
        "setbacks": {
            name: [setback(*each) for each in zip(swept[name], swept["clean"], spoilt, strict=True)]
            for name in ("junk", "skipped")
        },
        "steps_with_junk": spoilt,
        "skipped_steps": skips,
    }


def steps_with_junk(clean: Any, spoiled: Any) -> list[int]:
    """Those whose batches differ between the two runs."""
    config = gptjax.stored_config(clean.workdir)
    shape = {"context_length": config.model.context_length, "batch_size": config.train.batch_size, "seed": config.seed}
    one, other = (TrainLoader(gptjax.prepare(gptjax.stored_config(run.workdir)), **shape) for run in (clean, spoiled))
    steps = range(1, config.train.steps + 1)
    return [step for step in steps if (one.batch(step).targets_BT != other.batch(step).targets_BT).any()]


def setback(run: Any, clean: Any, steps: list[int]) -> list[float]:
    """The loss above the clean run's at each of the steps after one with junk, less that at the step before it."""
    ours, theirs = ({line["step"]: line["loss"] for line in metrics(each.workdir)} for each in (run, clean))
    gaps = {step: ours[step] - theirs[step] for step in ours if step not in steps}
    stretches = [[step - 1, *range(step + 1, step + 1 + AFTER)] for step in steps]
    gaps_NA = np.array([[gaps[step] for step in each] for each in stretches if gaps.keys() >= set(each)])
    return (gaps_NA[:, 1:] - gaps_NA[:, :1]).mean(axis=0).tolist()


def metrics(workdir: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def show(results: dict[str, Any], figure: Any) -> None:
    rate, found = results["rate"], results["junk"]
    print(*rate["runs"]["trunk"]["warnings"], sep="\n")
    logits = ", ".join(f"{logit:.0f}" for logit in rate["logits"])
    print(f"At step {rate['alarm']} the layers' largest logits are {logits}. The branches leave at {rate['step']}.\n")
    rows = [
        [NAMES[name], f"{run['val_loss'][-1][1]:.3f}", f"{run['logit'][-1][1]:,.0f}", len(run["warnings"])]
        for name, run in rate["runs"].items()
    ]
    study.print_table(["run", "final validation loss", "largest logit at the end", "warnings"], rows)

    print(found["warning"], f"Row {found['row']['row']}: {found['row']['text']}", *found["row"]["found_in"], sep="\n")
    print("The junk was planted in documents {:,} to {:,}.\n".format(*found["planted"]))
    losses = {name: np.reshape(each, (len(found["clips"]), -1)) for name, each in found["val_losses"].items()}
    labels, rows = [f"clipped at {clip:g}" if clip else "not clipped" for clip in found["clips"]], []
    for index, label in enumerate(labels):
        saved = losses["junk"][index] - losses["skipped"][index]
        means = (f"{each[index].mean():.4f}" for each in losses.values())
        rows.append([label, *means, f"{saved.mean():+.4f}", ", ".join(f"{each:+.4f}" for each in saved)])
    study.print_table(["gradient", "clean text", "with junk", "with junk, skipping", "saved", "by seed"], rows)
    shape = len(labels), -1, AFTER
    setbacks = {name: np.reshape(each, shape).mean(axis=1) for name, each in found["setbacks"].items()}
    rows = [
        [label, *(f"{each[index].mean():+.4f}" for each in setbacks.values())] for index, label in enumerate(labels)
    ]
    study.print_table(["gradient", f"setback over the {AFTER} steps after junk", "with skipping"], rows)
    pairs = [(set(a), set(b)) for a, b in zip(found["steps_with_junk"], found["skipped_steps"], strict=True)]
    print(
        f"Of {sum(len(a) for a, _ in pairs)} steps with junk, {sum(len(a & b) for a, b in pairs)} were skipped; "
        f"so were {sum(len(b - a) for a, b in pairs)} without any."
    )

    left, middle, right = figure.subplots(1, 3)
    for (name, run), colour in zip(rate["runs"].items(), (study.ORANGE, study.BLUE, study.GREY), strict=True):
        for axes, key in ((left, "val_loss"), (middle, "logit")):
            start = [point for point in rate["runs"]["trunk"][key] if point[0] == rate["step"] and name != "trunk"]
            axes.plot(*zip(*start, *run[key], strict=True), color=colour, linewidth=1.2, label=NAMES[name])
    left.set(xlabel="Step", ylabel="Validation loss")
    middle.set(xlabel="Step", ylabel="Largest attention logit", yscale="log")
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper left", ncols=3, frameon=False)
    for index, (label, colour) in enumerate(zip(labels, ("#009e73", "black"), strict=False)):
        for name, style, suffix in (("junk", "-", ""), ("skipped", ":", ", skipping")):
            right.plot(range(1, AFTER + 1), setbacks[name][index], style, color=colour, label=label + suffix)
    right.set(xlabel="Steps after one with junk", ylabel="Loss above the clean run's")
    right.set_ylim(top=right.get_ylim()[1] + 0.5 * np.ptp(right.get_ylim()))  # Room for the legend.
    right.legend(frameon=False, fontsize=8, loc="upper right")


if __name__ == "__main__":
    study.run(study.flags("gone_wrong", __doc__), measure, show)
