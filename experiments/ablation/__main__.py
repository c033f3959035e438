"""Measures what each part of the recipe is worth, on the corpus that it was tuned on and on another."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import gptjax
from experiments import study
from experiments.ablation import parts
from gptjax.config.extensions import import_file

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
    """By corpus and change, each seed's validation loss; and by change, the seconds that its steps took."""
    changes, corpora, own = CHANGES, CORPORA, ["seed", *CORPORA["Python"]]
    if args.parts:
        args.workdir /= "parts"
        args.workdir.mkdir(exist_ok=True)
        changes, corpora = parts.CHANGES, parts.corpora(args.workdir, args.quick)
        import_file(Path(__file__).with_name("extension.py"))
    if args.quick:
        changes, corpora = dict([*changes.items()][:3:2]), {"Python": corpora["Python"]}
    losses, seconds = {}, []
    for corpus, settings in corpora.items():
        config, folder = study.load_config(args, settings, own), args.workdir / corpus
        runs = gptjax.sweep(config, folder, {"seed": range(SEEDS)}, list(changes.values()), parallel=args.parallel)
        if failed := [run for run in runs if run.status != "finished"]:
            raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")
        losses[corpus] = dict(zip(changes, np.reshape([r.val_loss for r in runs], (-1, SEEDS)).tolist(), strict=True))
        seconds.append(np.reshape([training_seconds(run.workdir) for run in runs], (-1, SEEDS)).min(axis=1))
    return {"losses": losses, "seconds": dict(zip(changes, np.sum(seconds, axis=0).tolist(), strict=True))}


def training_seconds(workdir: str) -> float:
    """At the run's best pace, which other work disturbs least."""
    config = gptjax.stored_config(workdir)
    lines = [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]
    tokens = config.train.steps * config.train.batch_size * config.model.context_length
    return tokens / max(line.get("tokens_per_second") or 0 for line in lines)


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
    times = [f"{seconds / results['seconds'][recipe]:.2f}" for seconds in results["seconds"].values()]
    study.print_table(["change", *results["losses"], "time"], zip([recipe, *names], *columns, times, strict=True))
    axes.axvline(0, color=study.GREY, linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Validation loss above the recipe's, with 95% intervals", ylim=(len(names) - 0.5, -0.5))
    axes.legend(frameon=False, loc="lower right")


if __name__ == "__main__":
    parser = study.flags("ablation", __doc__)
    parser.add_argument("--parts", action="store_true", help="the parts of `modern`, and those that were left out")
    parser.add_argument("--parallel", type=int, default=0, metavar="N", help="train in so many processes")
    study.run(parser, measure, show)
