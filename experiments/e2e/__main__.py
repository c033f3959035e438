"""Tunes GPT-2 to describe restaurants, in full and with LoRA, and scores it with BLEU beside peft and no tuning."""

import argparse
import csv
import importlib.util
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gptjax
from experiments import study

HOME = "https://raw.githubusercontent.com/tuetschek/e2e-dataset/master"
FILES = {
    "e2e_dev.csv": ("devset.csv", "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9"),
    "e2e_test.csv": ("testset_w_refs.csv", "edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd"),
}
LONGEST, BATCH, RESAMPLES = 64, 32, 1000
COLOURS = {"full": study.ORANGE, "LoRA": study.BLUE, "peft": "black"}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    if not all(map(importlib.util.find_spec, ("peft", "sacrebleu"))):
        raise gptjax.Error('The study needs peft and sacrebleu. Run: pip install -e ".[reference]"')
    dev, test = (
        study.provided(name) or study.download(f"{HOME}/{theirs}", args.workdir / name, sha256)
        for name, (theirs, sha256) in FILES.items()
    )
    references = dict(itertools.islice(references_in(test).items(), 4 if args.quick else None))
    prompts, longest = [f"{meaning}\n" for meaning in references], 16 if args.quick else LONGEST
    config = study.load_config(args, {"data.source": dev}, own=["data.source", "data.prompt_template"])
    full = study.load_config(args, {"data.source": dev, "train.lora_rank": None})
    runs = {name: gptjax.train(each, args.workdir / name) for name, each in (("LoRA", config), ("full", full))}
    settled = gptjax.stored_config(runs["LoRA"].workdir)

    def ours(model: str) -> dict[str, Any]:
        return {"answers": gptjax.load(model).generate(prompts, longest, temperature=0, batch_size=BATCH)}

    def theirs() -> dict[str, Any]:
        from experiments.e2e import with_peft

        model, losses = with_peft.tune(settled, logged(runs["LoRA"].workdir, "learning_rate"))
        return {"answers": with_peft.answers(model, config.train.init_from, prompts, longest, BATCH), "losses": losses}

    folder = args.workdir / f"answers-{runs['LoRA'].step}"
    models = {"untuned": kept(folder / "untuned.json", lambda: ours(config.train.init_from))}
    for name, run in runs.items():
        models[name] = kept(folder / f"{name}.json", lambda run=run: ours(run.workdir))
        models[name] |= {"losses": logged(run.workdir, "loss"), "val_loss": run.val_loss}
    models["peft"] = kept(folder / "peft.json", theirs)
    for model in models.values():
        texts = [answer.strip().partition("\n")[0] for answer in model.pop("answers")]
        model |= {"example": texts[len(texts) // 2], "bleu": bleu(texts, list(references.values()))}
    return {"models": models, "meanings": len(prompts), "example": list(references)[len(prompts) // 2]}


def references_in(path: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            found.setdefault(row["mr"], []).append(row["ref"])
    return found


def logged(workdir: str, key: str) -> list[float]:
    return [json.loads(line)[key] for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def kept(path: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(make(), indent=1))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def bleu(texts: list[str], references: list[list[str]]) -> tuple[float, float]:
    """sacreBLEU's, in lower case and against all of a meaning's references, with half its 95% bootstrap interval."""
    import sacrebleu

    streams = list(itertools.zip_longest(*references))
    score = sacrebleu.BLEU(lowercase=True).corpus_score(texts, streams, n_bootstrap=RESAMPLES)
    return score.score, float(score._ci)


def show(results: dict[str, Any], figure: Any) -> None:
    models = results["models"]
    rows = [[name, "{:.1f} ± {:.1f}".format(*each["bleu"]), each["example"]] for name, each in models.items()]
    header = ["model", f"BLEU on {results['meanings']} meanings", f"for `{results['example']}`"]
    study.print_table(header, [[cell.replace("|", "\\|") for cell in row] for row in rows])

    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for name, colour in COLOURS.items():
        losses, span = models[name]["losses"], max(1, len(models[name]["losses"]) // 20)
        smooth = np.convolve(losses, np.ones(span) / span, "valid")
        left.plot(span + np.arange(len(smooth)), smooth, ":" if name == "peft" else "-", color=colour, label=name)
    left.set(xlabel="Step", ylabel=f"Training loss, mean of {span} steps")
    left.legend(frameon=False)
    scores, halves = zip(*(each["bleu"] for each in models.values()), strict=True)
    bars = right.bar(
        list(models),
        scores,
        yerr=halves,
        color=[(COLOURS | {"peft": study.GREY}).get(name, "#bbbbbb") for name in models],
    )
    right.bar_label(bars, fmt="%.1f", padding=2)
    right.set(ylabel="BLEU, with its 95% interval", ylim=(0, 1.15 * max(scores) + 1))


if __name__ == "__main__":
    study.run(study.flags("e2e", __doc__), measure, show)
