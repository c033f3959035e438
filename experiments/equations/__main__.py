"""Trains a model to complete the laws of physics, and judges its completions by symbolic equivalence."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import gptjax
from experiments import study
from experiments.equations import corpus, judge
from experiments.equations.corpus import Form

ASKED = {"name": "from the law's name", "given": "given its usual form"}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    config = study.load_config(args, own=["data.source"])
    laws = corpus.usual_forms()[: 8 if args.quick else None]
    seen, held_out = corpus.split(laws, config.seed)
    lines = list(corpus.lines(seen, held_out, 3_000 if args.quick else 200_000, config.seed))
    config.data.source = study.write_documents(args.workdir / "corpus.jsonl", lines)
    gptjax.train(config, args.workdir / "model")

    usual = {law.law: law for law in laws}
    by_name = {form.law: [other for other in seen if other.law == form.law] for form in laws}
    patterns = {corpus.pattern(a, b) for forms in by_name.values() for a in forms for b in forms if a != b}
    questions = [
        {"forms": name, "asked": asked, "form": form, "prompt": corpus.prompt(form, given)}
        | {"known_pattern": corpus.pattern(form, given) in patterns if given else None}
        for name, forms in (("seen", seen), ("held out", held_out))
        for form in forms
        for asked, given in (("name", None), ("given", usual[form.law]))
        if form != given
    ]
    curve = {}
    for step in study.saved_steps(config):
        answers = answer(gptjax.load(args.workdir / "model", checkpoint=step), questions)
        curve[step] = tally(answers)
    with (args.workdir / "answers.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(each, ensure_ascii=False) + "\n" for each in answers)
    novel = [each for each in answers if each["forms"] == "held out" and each["asked"] == "given"]
    return {
        "laws": len(laws),
        "curve": curve,
        "final": curve[config.train.steps],
        "patterns": {
            name: count([each for each in novel if each["known_pattern"] == known])
            for name, known in (("known", True), ("new", False))
        },
    }


def answer(lm: gptjax.LanguageModel, questions: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    completions = lm.generate([each["prompt"] for each in questions], 48, temperature=0, batch_size=32)
    answers = []
    for question, completion in zip(questions, completions, strict=True):
        form: Form = question["form"]
        right, verbatim = judge.equivalent(completion, form.formula), completion.strip() == form.formula
        answers.append(question | {"completion": completion.strip(), "right": right, "verbatim": verbatim})
    return answers


def tally(answers: Sequence[dict[str, Any]]) -> dict[str, dict[str, dict[str, Any]]]:
    return {
        forms: {asked: count([a for a in answers if (a["forms"], a["asked"]) == (forms, asked)]) for asked in ASKED}
        for forms in ("seen", "held out")
    }


def count(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"of": len(answers)} | {key: sum(each[key] for each in answers) for key in ("right", "verbatim")}


def show(results: dict[str, Any], figure: Any) -> None:
    def cells(counts: dict[str, int]) -> list[Any]:
        right, of = counts["right"], counts["of"]
        return [f"{right} of {of}", study.share(right, of), counts["verbatim"]]

    rows = [[forms, ASKED[asked], *cells(n)] for forms, by in results["final"].items() for asked, n in by.items()]
    rows += [["held out", f"the same, {name} pattern", *cells(n)] for name, n in results["patterns"].items()]
    study.print_table(["forms", "asked", "right", "share (95% interval)", "verbatim"], rows)

    for axes, asked in zip(figure.subplots(1, 2, sharey=True), ASKED, strict=True):
        for forms, colour in (("seen", study.BLUE), ("held out", study.ORANGE)):
            counts = {step: tallies[forms][asked] for step, tallies in results["curve"].items()}
            study.plot_shares(
                axes, {step: (n["right"], n["of"]) for step, n in counts.items()}, colour, f"Forms {forms}"
            )
        axes.set(title=ASKED[asked].capitalize(), xlabel="Step", ylim=(0, 1.03))
    figure.axes[0].set_ylabel("Equivalent completions")
    figure.axes[0].legend(frameon=False)


if __name__ == "__main__":
    study.run(study.flags("equations", __doc__), measure, show)
