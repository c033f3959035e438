"""Measures what each switch of the modern recipe is worth, on the corpus that it was tuned on and on another."""

import argparse
from typing import Any

import numpy as np
from scipy import stats

import gptjax
from experiments import study

CORPORA = {
    "Shakespeare": {"data.source": "tiny_shakespeare"},
    "Python": {"data.source": "python_stdlib", "data.tokenizer": "byte"},
}
ADAMW = {"optimizer.name": "adamw", "optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 20}
LAYERNORM = {"model.norm": "layernorm", "model.norm_scale": True}
REMOVED = {
    "AdamW for Muon": ADAMW,
    "learned positions for RoPE": {"model.positions": "learned"},
    "no zero initialisation": {"model.zero_init": False},
    "no QK-norm": {"model.qk_norm": False},
    "no embedding norm": {"model.embedding_norm": False},
    "GELU for ReLU²": {"model.mlp": "gelu"},
    "LayerNorm for bare RMSNorm": LAYERNORM,
    "initial scale of 0.02 for 0.08": {"model.init_std": 0.02},
    "cosine for WSD": {"optimizer.schedule": "cosine"},
}
CHANGES = {
    "the recipe": {},
    "the classic model, with AdamW": {key: value for change in REMOVED.values() for key, value in change.items()},
    **REMOVED,
    "linear for WSD": {"optimizer.schedule": "linear"},
    "with logits capped at 15": {"model.logit_cap": 15.0},
    "with z-loss of 1e-4": {"train.z_loss": 1e-4},
}
SEEDS = 3


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """By corpus and change, each seed's validation loss."""
    changes = {name: CHANGES[name] for name in ("the recipe", "AdamW for Muon")} if args.quick else CHANGES
    losses = {}
    for corpus in ["Python"] if args.quick else CORPORA:
        config = study.load_config(args, CORPORA[corpus], own=["seed", *CORPORA["Python"]])
        runs = gptjax.sweep(config, args.workdir / corpus, {"seed": range(SEEDS)}, list(changes.values()))
        if failed := [run for run in runs if run.status != "finished"]:
            raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")
        losses[corpus] = dict(zip(changes, np.reshape([r.val_loss for r in runs], (-1, SEEDS)).tolist(), strict=True))
    return {"losses": losses}


def difference(losses: list[float], baseline: list[float]) -> tuple[float, float]:
    """The mean difference, paired by seed, and half of Student's 95% interval."""
    paired = np.subtract(losses, baseline)
    return paired.mean(), stats.t.ppf(0.975, len(paired) - 1) * stats.sem(paired)


def show(results: dict[str, Any], figure: Any) -> None:
    figure.set_size_inches(8, 4.4)
    axes, columns = figure.subplots(), []
    for (corpus, losses), colour, shift in zip(
        results["losses"].items(), (study.BLUE, study.ORANGE), (-0.15, 0.15), strict=False
    ):
        recipe, *names = losses
        means, halves = np.transpose([difference(losses[name], losses[recipe]) for name in names])
        columns.append([f"{np.mean(losses[recipe]):.3f}", *map("{:+.3f} ± {:.3f}".format, means, halves)])
        axes.errorbar(means, np.arange(len(names)) + shift, xerr=halves, fmt="o", color=colour, label=corpus)
    study.print_table(["change", *results["losses"]], zip([recipe, *names], *columns, strict=True))
    axes.axvline(0, color=study.GREY, linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Validation loss above the recipe's, with 95% intervals", ylim=(len(names) - 0.5, -0.5))
    axes.legend(frameon=False, loc="lower right")


if __name__ == "__main__":
    study.run(study.flags("ablation", __doc__), measure, show)
