"""Looks inside GPT-2: a logit lens, its induction heads, and what removing those heads does to its loss."""

import argparse
import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import gptjax
from experiments import study, wikitext
from experiments.inside_gpt2 import extension

GPT2 = "openai-community/gpt2"
FULL = {"passages": 31, "length": 96, "repeats": 8, "period": 48, "draws": 10}
QUICK = {"passages": 2, "length": 96, "repeats": 1, "period": 24, "draws": 1}
TEXTS = {"repeats": "random repeats", "echoes": "text: repeated pairs", "fresh": "text: the rest", "text": "text: all"}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    if args.overrides:
        raise gptjax.Error(f"This study trains nothing. Leave --config.{min(args.overrides)} out.")
    size, random = QUICK if args.quick else FULL, np.random.default_rng(0)
    lm = gptjax.load(GPT2)
    text_BT = passages(lm, wikitext.paragraphs(args.workdir), size["passages"], size["length"])
    repeats_BT = np.tile(random.integers(lm.tokenizer.vocab_size, size=(size["repeats"], size["period"])), 2)
    echoes_BT = echoes(text_BT)

    def losses(model: gptjax.LanguageModel) -> dict[str, float]:
        on_text_BT = extension.token_losses(model, text_BT)
        return {
            # Nothing foretells the second copy's first token.
            "repeats": float(extension.token_losses(model, repeats_BT)[:, size["period"] :].mean()),
            "echoes": float(on_text_BT[echoes_BT].mean()),
            "fresh": float(on_text_BT[~echoes_BT].mean()),
            "text": float(on_text_BT.mean()),
        }

    scores_LH = extension.induction_scores(lm, repeats_BT, size["period"])
    if not 0 < args.heads < scores_LH.size:
        raise gptjax.Error(f"--heads={args.heads} must lie between 1 and {scores_LH.size - 1}.")
    per_layer = scores_LH.shape[1]
    heads = [divmod(int(index), per_layer) for index in np.argsort(-scores_LH, axis=None)[: args.heads]]
    controls = [other_heads(heads, per_layer, random) for _ in range(size["draws"])]
    removed = {}
    for way, rest_LD in {"zeroed": None, "at rest": extension.resting_outputs(lm, text_BT)}.items():
        induction, *others = (losses(extension.without_heads(lm, each, rest_LD)) for each in [heads, *controls])
        removed[way] = {"induction": induction, "others": others}
    counts = size["repeats"] * (size["period"] - 1), int(echoes_BT.sum()), int((~echoes_BT).sum()), echoes_BT.size
    return {
        "targets": dict(zip(TEXTS, counts, strict=True)),
        "lens": {name: each_LB.mean(axis=1).tolist() for name, each_LB in extension.logit_lens(lm, text_BT).items()},
        "scores": scores_LH.tolist(),
        "heads": heads,
        "controls": controls,
        "whole": losses(lm),
        "removed": removed,
    }


def passages(lm: gptjax.LanguageModel, paragraphs: Sequence[str], count: int, length: int) -> np.ndarray:
    """The first `length` tokens of evenly spaced paragraphs, of those that have lost no rare word."""
    rows = [lm.tokenizer.encode(" ".join(wikitext.sentences(each))) for each in paragraphs if "<unk>" not in each]
    rows = [row[:length] for row in rows if len(row) >= length]
    if len(rows) < count:
        raise gptjax.Error(f"The study needs {count} paragraphs of {length} tokens, and the text has {len(rows)}.")
    return np.array(rows[:: len(rows) // count][:count])


def echoes(tokens_BT: np.ndarray) -> np.ndarray:
    """For each token after the first, whether it has followed the same token before in its row."""
    rows = [list(itertools.pairwise(tokens_T)) for tokens_T in tokens_BT.tolist()]
    return np.array([[pair in pairs[:place] for place, pair in enumerate(pairs)] for pairs in rows])


def other_heads(heads: Sequence[tuple[int, int]], per_layer: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """As many other heads, from the same layers."""
    others = []
    for layer, count in collections.Counter(layer for layer, _ in heads).items():
        if 2 * count > per_layer:
            raise gptjax.Error(f"Layer {layer} has too few other heads for a control. Lower --heads.")
        rest = [head for head in range(per_layer) if (layer, head) not in heads]
        others += [(layer, int(head)) for head in random.choice(rest, count, replace=False)]
    return others


def show(results: dict[str, Any], figure: Any) -> None:
    lens, scores_LH, heads = results["lens"], np.array(results["scores"]), results["heads"]
    study.print_table(
        ["blocks run", "loss", "first choice is right", "is the whole model's"],
        [
            [depth, f"{loss:.2f}", f"{right:.1%}", f"{agrees:.1%}"]
            for depth, (loss, right, agrees) in enumerate(zip(lens["loss"], lens["right"], lens["agrees"], strict=True))
        ],
    )
    print("Induction scores:", ", ".join(f"{layer}.{head} has {scores_LH[layer, head]:.2f}" for layer, head in heads))
    print(f"The next is {np.sort(scores_LH, axis=None)[-len(heads) - 1]:.2f}, the median {np.median(scores_LH):.3f}.\n")
    rows = [["none", *(f"{results['whole'][key]:.2f}" for key in TEXTS)]]
    for way, losses in results["removed"].items():
        others = [[draw[key] for draw in losses["others"]] for key in TEXTS]
        rows.append([f"induction, {way}", *(f"{losses['induction'][key]:.2f}" for key in TEXTS)])
        rows.append([f"others, {way}", *(f"{np.mean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in others)])
    study.print_table(
        ["heads removed", *(f"{label} ({results['targets'][key]:,})" for key, label in TEXTS.items())], rows
    )

    figure.set_size_inches(8, 6.2)
    top, bottom = figure.subfigures(2)
    axes = top.subplot_mosaic([["lens", "scores"]]) | bottom.subplot_mosaic([["repeats", "echoes", "fresh"]])
    axes["fresh"].sharey(axes["echoes"])
    axes["lens"].plot(lens["agrees"], "o-", color=study.GREY, label="the whole model's")
    axes["lens"].plot(lens["right"], "o-", color=study.BLUE, label="the next token")
    axes["lens"].set(title="Logit lens", xlabel="Blocks run", ylabel="Share of first choices", ylim=(0, 1.03))
    axes["lens"].yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
    axes["lens"].legend(frameon=False)
    figure.colorbar(axes["scores"].imshow(scores_LH, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower"))
    axes["scores"].plot(*np.transpose(heads)[::-1], "x", color=study.ORANGE, markeredgewidth=2)
    axes["scores"].set(title="Induction score (×: removed)", xlabel="Head", ylabel="Layer")
    for key in ("repeats", "echoes", "fresh"):
        whole = results["whole"][key]
        axes[key].axhline(0, color=study.GREY, linewidth=1)
        for place, losses in enumerate(results["removed"].values()):
            rises = [draw[key] - whole for draw in losses["others"]]
            (cross,) = axes[key].plot(
                place, losses["induction"][key] - whole, "x", color=study.ORANGE, markeredgewidth=2
            )
            spread = place + np.linspace(-0.25, 0.25, len(rises))
            (rings,) = axes[key].plot(spread, rises, "o", color=study.GREY, fillstyle="none")
        axes[key].set_xticks([0, 1], results["removed"])
        axes[key].set(title=TEXTS[key].capitalize(), xlim=(-0.5, 1.5))
    axes["repeats"].set(ylabel="Rise in the loss, nats")
    axes["fresh"].legend([cross, rings], ["induction heads", "draws of others"], loc="center right")


if __name__ == "__main__":
    parser = study.flags("inside_gpt2", __doc__)
    parser.epilog = None  # There are no settings, and nothing to resume.
    parser.add_argument("--heads", type=int, default=5, help="how many best-scoring heads to remove (default: 5)")
    study.run(parser, measure, show)
