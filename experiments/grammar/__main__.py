"""Follows a model's accuracy on BLiMP as it trains on English, beside an untrained model and GPT-2."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import gptjax
from experiments import study, wikitext
from experiments.grammar import blimp

SAMPLED_PAIRS = 15  # Of each paradigm, in blimp_sample.jsonl.


def measure(args: argparse.Namespace) -> dict[str, Any]:
    sample = study.provided("blimp_sample.jsonl") if args.pairs <= SAMPLED_PAIRS else None
    pairs = blimp.read(args.blimp or sample or study.download(blimp.HOME, args.workdir / "blimp.zip"), args.pairs)
    source = {"data.source": args.text or args.overrides.get("data.source") or default_text(args)}
    config = study.load_config(args, source)
    reference = args.reference or ("none" if args.quick else "openai-community/gpt2")
    others = {} if reference == "none" else {reference: blimp.judge(gptjax.load(reference), pairs)}

    # One step that changes nothing leaves the very weights that training starts from.
    frozen = {"train.steps": 1, "optimizer.learning_rate": 0, "optimizer.warmup_steps": 0}
    gptjax.train(study.load_config(args, source | frozen), args.workdir / "untrained")
    outcome = gptjax.train(config, args.workdir / "model")
    right = {0: blimp.judge(gptjax.load(args.workdir / "untrained"), pairs)}
    for step in study.saved_steps(config):
        lm = gptjax.load(args.workdir / "model", checkpoint=step)
        right[step] = blimp.judge(lm, pairs)

    def by_phenomenon(values: np.ndarray) -> dict[str, tuple[float, float]]:
        names = sorted({pair.phenomenon for pair in pairs})
        chosen = {name: [i for i, pair in enumerate(pairs) if pair.phenomenon == name] for name in names}
        parts = {name: blimp.estimate(values[rows], [pairs[i] for i in rows]) for name, rows in chosen.items()}
        return {"all": blimp.estimate(values, pairs)} | parts

    models = {"untrained": right[0], "trained": right[config.train.steps]} | others
    tokens_per_step = config.train.batch_size * (config.train.sequence_length or config.model.context_length)
    return {
        "pairs": len(pairs),
        "parameters": lm.parameters,
        "val_bpb": outcome.val_bpb,
        "curve": {step * tokens_per_step: blimp.estimate(values, pairs) for step, values in right.items()},
        "models": {name: by_phenomenon(values) for name, values in models.items()},
        "gain": blimp.estimate(models["trained"] - models["untrained"], pairs),
    }


def default_text(args: argparse.Namespace) -> str:
    """A sentence a document, so that the model knows how one begins after an end token."""
    paragraphs = wikitext.paragraphs(args.workdir)[: 600 if args.quick else None]
    sentences = (sentence for paragraph in paragraphs for sentence in wikitext.sentences(paragraph))
    return study.write_documents(args.workdir / "sentences.jsonl", sentences)


def show(results: dict[str, Any], figure: Any) -> None:
    models = results["models"]
    rows = [
        [part.replace("_", " "), *("{:.1f} ± {:.1f}".format(*100 * np.array(by[part])) for by in models.values())]
        for part in models["trained"]
    ]
    study.print_table(["phenomenon", *models], rows)
    print("Training gains {:.1f} ± {:.1f} points, pair by pair.".format(*100 * np.array(results["gain"])))

    axes, millions = figure.subplots(), np.array(list(results["curve"])) / 1e6
    lines = {name: np.array([by["all"]] * len(millions)) for name, by in models.items()}
    lines["trained"] = np.array(list(results["curve"].values()))
    for (name, line), colour in zip(lines.items(), (study.GREY, study.BLUE, study.ORANGE), strict=False):
        mean, half = line.T
        label = f"in training ({results['parameters']:,} parameters)" if name == "trained" else name
        axes.plot(millions, mean, "o-" if name == "trained" else "--", color=colour, label=label.replace("$", r"\$"))
        axes.fill_between(millions, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Millions of tokens trained on", ylabel=f"Accuracy on {results['pairs']:,} pairs")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(0, 0.68), reverse=True)


if __name__ == "__main__":
    parser = study.flags("grammar", __doc__)
    parser.add_argument("--text", help="what to train on, as for data.source (default: WikiText-2)")
    parser.add_argument("--blimp", type=Path, help="BLiMP's archive, its data folder or a file (default: download)")
    parser.add_argument("--pairs", type=int, default=SAMPLED_PAIRS, help="of each paradigm, up to 1000 (default: 15)")
    parser.add_argument("--reference", help="a model to compare with, or none (default: GPT-2; with --quick, none)")
    study.run(parser, measure, show)
