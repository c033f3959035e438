"""Trains with a second head that predicts two tokens ahead, beside a twin without it, and exports the model."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gptjax
from experiments import study, wikitext
from experiments.two_ahead import extension  # noqa: F401

SEEDS = 4
HELD_OUT = 0.1  # The last paragraphs, so that all but one of their articles are new to the model.
OBJECTIVES = {"one head": "next_token", "two heads": "two_ahead"}
PROMPT = "The song was"


def measure(args: argparse.Namespace) -> dict[str, Any]:
    paragraphs = wikitext.paragraphs(args.workdir)[: 500 if args.quick else None]
    cut = round(len(paragraphs) * (1 - HELD_OUT))
    texts = {"source": paragraphs[:cut], "val_source": paragraphs[cut:]}
    data = {f"data.{key}": study.write_documents(args.workdir / f"{key}.jsonl", each) for key, each in texts.items()}
    config = study.load_config(args, data, own=[*data, "seed", "train.objective"])
    grid = {"train.objective": OBJECTIVES.values(), "seed": range(1 if args.quick else SEEDS)}
    swept = gptjax.sweep(config, args.workdir / "sweep", grid)
    if failed := [run for run in swept if run.status != "finished"]:
        raise gptjax.Error(f"The run in {failed[0].workdir} did not finish. {failed[0].message or ''}")

    models = {}
    for name, objective in OBJECTIVES.items():
        runs = [run for run in swept if run.overrides["train.objective"] == objective]
        lm, logs = gptjax.load(runs[0].workdir), [metrics(run.workdir) for run in runs]
        keys = [key for key in ("step", "loss", "ahead_loss") if key in logs[0][0]]
        models[name] = {
            "parameters": lm.parameters,
            "val_losses": [run.val_loss for run in runs],
            "curves": {key: np.mean([[line[key] for line in lines] for lines in logs], 0).tolist() for key in keys},
        }
    sample = PROMPT + lm.generate(PROMPT, max_new_tokens=28, top_k=10, seed=0)
    return {"models": models, "sample": sample, "exports": {kind: exported(lm, kind) for kind in ("gptjax", "hf")}}


def metrics(workdir: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def exported(lm: gptjax.LanguageModel, kind: str) -> str:
    """What an export holds once it is read back, and how far its logits lie from the run's."""
    tokens_BT = [lm.tokenizer.encode(PROMPT)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            lm.export(folder, format=kind)
        except gptjax.Error as error:  # Some settings have no equivalent in transformers.
            return str(error)
        copy = gptjax.load(folder)
        gap = np.abs(copy.logits(tokens_BT) - lm.logits(tokens_BT)).max()
    return f"{copy.parameters:,} parameters; its logits differ from the run's by at most {gap:.1g}."


def show(results: dict[str, Any], figure: Any) -> None:
    rows = []
    for name, model in results["models"].items():
        losses = model["val_losses"]
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, f"{model['parameters']:,}", f"{np.mean(losses):.3f}", each])
    study.print_table(["model", "parameters, as loaded", "validation loss", "by seed"], rows)
    one, two = results["models"].values()
    gaps = np.subtract(two["val_losses"], one["val_losses"])
    print(f"The second head changes the loss by {gaps.mean():+.3f}; by seed,", ", ".join(f"{g:+.3f}" for g in gaps))
    for kind, outcome in results["exports"].items():
        print(f"Export as {kind}: {outcome}")
    print(f"Sample: {results['sample']}")

    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    for model, key, style, colour, label in (
        (two, "ahead_loss", "--", study.BLUE, "two heads: two ahead"),
        (two, "loss", "-", study.BLUE, "two heads: next token"),
        (one, "loss", "-", study.ORANGE, "one head: next token"),
    ):
        left.plot(model["curves"]["step"], model["curves"][key], style, color=colour, linewidth=1.2, label=label)
    left.set(xlabel="Step", ylabel="Training loss, mean of the seeds")
    left.legend(frameon=False)
    right.plot([0, 1], [one["val_losses"], two["val_losses"]], color=study.GREY, linewidth=0.6)
    for place, (model, colour) in enumerate(((one, study.ORANGE), (two, study.BLUE))):
        right.plot([place] * len(gaps), model["val_losses"], "o", color=colour)
    right.set_xticks([0, 1], list(results["models"]))
    right.set(ylabel="Final validation loss, each seed", xlim=(-0.5, 1.5))


if __name__ == "__main__":
    study.run(study.flags("two_ahead", __doc__), measure, show)
