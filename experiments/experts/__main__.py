"""Trains a mixture of experts through an extension, with and without a balancing loss, beside a dense twin."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gptjax
from experiments import study
from experiments.experts import extension  # noqa: F401

SEEDS = 3
COLOURS = {"dense": study.GREY, "balanced": study.BLUE, "unbalanced": study.ORANGE}
PROMPT = "ROMEO:"
MESHES = {1: {}, 8: {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatch_size": 2}}
FEW_STEPS = {"train.steps": 5, "train.log_every": 1, "optimizer.warmup_steps": 0, "train.final_eval_tokens": 1024}
TRAIN = """
import json, sys, gptjax, experiments.experts.extension
gptjax.configure()
gptjax.train(gptjax.load_config(sys.argv[1], json.loads(sys.argv[2])), sys.argv[3])
"""


def measure(args: argparse.Namespace) -> dict[str, Any]:
    config = study.load_config(args, own=["seed", "model.mlp", *MESHES[8]])
    width = config.model.top_k * (config.model.d_ff or 4 * config.model.d_model)
    changes = {"dense": {"model.mlp": "gelu", "model.d_ff": width}, "balanced": {}, "unbalanced": {"model.balance": 0}}
    seeds = range(1 if args.quick else SEEDS)
    swept = gptjax.sweep(config, args.workdir / "sweep", {"seed": seeds}, list(changes.values()))
    if failed := [run for run in swept if run.status != "finished"]:
        raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")

    models = {}
    for name, change in changes.items():
        runs = [run for run in swept if run.overrides == change | {"seed": run.overrides["seed"]}]
        lm, logs = gptjax.load(runs[0].workdir), [metrics(run.workdir) for run in runs]
        models[name] = {"parameters": lm.parameters, "val_losses": [run.val_loss for run in runs]}
        if name != "dense":
            models[name]["steps"] = [line["step"] for line in logs[0]]
            models[name]["loads_RSLN"] = [loads(lines, config.model.experts).tolist() for lines in logs]
        if name == "balanced":
            decoding = decode_twice(lm, PROMPT, config.model.context_length)
    variant = "quick" if args.quick else "full"
    with tempfile.TemporaryDirectory() as folder:
        devices = {n: train_on(n, variant, args.overrides, Path(folder, str(n))) for n in MESHES}
    return {"models": models, "decoding": decoding, "devices": devices}


def metrics(workdir: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def loads(lines: list[dict[str, Any]], experts: int) -> np.ndarray:
    """By logged step, layer and expert: its share of the router's choices."""
    return np.array([[line[f"load_{expert}"] for expert in range(experts)] for line in lines]).swapaxes(1, 2)


def decode_twice(lm: gptjax.LanguageModel, prompt: str, length: int) -> dict[str, str]:
    """The greedy continuation to `length` tokens from the cache, and what one pass of `logits` picks at each place."""
    tokens = list(lm.tokenizer.encode(prompt))
    cached = lm.generate(prompt, max_new_tokens=length - len(tokens), temperature=0.0)
    logits_TV = lm.logits([[*tokens, *lm.tokenizer.encode(cached)]])[0]
    return {"cached": cached, "logits": lm.tokenizer.decode(logits_TV[len(tokens) - 1 : -1].argmax(axis=1).tolist())}


def train_on(devices: int, variant: str, overrides: dict[str, Any], workdir: Path) -> list[dict[str, Any]]:
    """The metrics of a few steps on so many CPU devices. JAX counts them once, so this takes a new process."""
    print(f"Training for {FEW_STEPS['train.steps']} steps on {devices} x cpu.", file=sys.stderr)
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}"
    config, settings = f"{Path(__file__).with_name('config.py')}:{variant}", overrides | FEW_STEPS | MESHES[devices]
    done = subprocess.run(
        [sys.executable, "-c", TRAIN, config, json.dumps(settings), workdir],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise gptjax.Error(f"The run on {devices} x cpu did not finish. {cause}")
    return metrics(workdir)


def show(results: dict[str, Any], figure: Any) -> None:
    models, rows = results["models"], []
    for name, model in models.items():
        losses, extremes = model["val_losses"], ["", ""]
        if name != "dense":
            last_RLN = np.array(model["loads_RSLN"])[:, -10:].mean(axis=1)  # One batch would be noisy.
            extremes = [f"{last_RLN.min():.1%}", f"{last_RLN.max():.1%}"]
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, f"{model['parameters']:,}", f"{np.mean(losses):.3f}", each, *extremes])
    study.print_table(["model", "parameters", "validation loss", "by seed", "least load", "most load"], rows)

    one, eight = results["devices"].values()
    keys = ("loss", "balance_loss", "grad_norm")
    gaps = [max(abs(a[key] - b[key]) for a, b in zip(one, eight, strict=True)) for key in keys]
    study.print_table(
        ["figure", f"step {one[-1]['step']}, 1 device", "8 devices", "largest gap at any step"],
        [[k, f"{one[-1][k]:.6f}", f"{eight[-1][k]:.6f}", f"{gap:.0e}"] for k, gap in zip(keys, gaps, strict=True)],
    )
    cached, picked = results["decoding"].values()
    print(f"Cached decoding {'equals' if cached == picked else 'differs from'} `logits`: {PROMPT + cached!r}")
    plot(models, figure)


def plot(models: dict[str, Any], figure: Any) -> None:
    left, right = figure.subfigures(1, 2, width_ratios=(2, 1))
    _, _, L, N = np.shape(models["balanced"]["loads_RSLN"])
    grid = left.subplots(L, 2, sharex=True, sharey=True, squeeze=False)
    for column, name in zip(grid.T, ("balanced", "unbalanced"), strict=True):
        for layer, axes in enumerate(column):
            load_SN = np.array(models[name]["loads_RSLN"])[0, :, layer]
            axes.plot(models[name]["steps"], load_SN, color=COLOURS[name], linewidth=0.8)
            axes.axhline(1 / N, color="black", linestyle=":", linewidth=1)
            axes.set_title(f"{name}, layer {layer}", fontsize="medium")
            axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
        column[-1].set_xlabel("Step")
    left.supylabel("Each expert's load, seed 0", fontsize="medium")

    axes = right.subplots()
    for place, (name, model) in enumerate(models.items()):
        axes.plot([place] * len(model["val_losses"]), model["val_losses"], "o", color=COLOURS[name], alpha=0.7)
    axes.set_xticks(range(len(models)), list(models), rotation=20)
    axes.set(ylabel="Final validation loss, each seed", xlim=(-0.5, len(models) - 0.5))


if __name__ == "__main__":
    study.run(study.flags("experts", __doc__), measure, show)
