"""Trains a small BERT through an extension, and has it fill in blanks beside a causal model and word counts."""

import argparse
import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import gptjax
from experiments import study, wikitext
from experiments.masked_words import extension

HELD_OUT = 0.1  # The last paragraphs, so that all but one of their articles are new to the model.
GAP = 8  # Between blanks.
ATTENTIONS = {"two-way attention": "two_way", "causal attention": "causal"}
SENTENCES = (
    "The song was ___ as the second single from the album .",
    "He was born ___ 1920 and died ___ the age of 80 .",
    "The storm ___ to the north and ___ on September 12 .",
    "She moved to ___ York with her ___ .",
    "The capital of France is ___ .",
)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    paragraphs = wikitext.paragraphs(args.workdir)[: 1000 if args.quick else None]
    cut = round(len(paragraphs) * (1 - HELD_OUT))
    texts = {"source": " ".join(paragraphs[:cut]), "val_source": " ".join(paragraphs[cut:])}
    data = {f"data.{key}": study.write_documents(args.workdir / f"{key}.jsonl", [text]) for key, text in texts.items()}

    curves: dict[str, dict[int, int]] = {}
    for name, attention in list(ATTENTIONS.items())[: 1 if args.quick else None]:
        config = study.load_config(args, data | {"model.attention": attention}, own=[*data, "model.attention"])
        gptjax.train(config, args.workdir / attention)
        models = {step: gptjax.load(args.workdir / attention, checkpoint=step) for step in study.saved_steps(config)}
        if not curves:
            lm = models[config.train.steps]
            words = extension.word_ids(lm)
            rows_BT, hidden_BT = blanks(lm.tokenizer.encode(texts["val_source"]), config.model.context_length, words)
        curves[name] = {
            step: int(np.sum(guess(model, rows_BT, hidden_BT, words) == rows_BT[hidden_BT]))
            for step, model in models.items()
        }
    baselines = count_baselines(lm.tokenizer.encode(texts["source"]), rows_BT, hidden_BT, words)
    return {
        "parameters": lm.parameters,
        "blanks": int(hidden_BT.sum()),
        "curves": curves,
        "baselines": {name: int(np.sum(guesses == rows_BT[hidden_BT])) for name, guesses in baselines.items()},
        "filled": [extension.fill_in(lm, text) for text in args.fill or SENTENCES],
    }


def blanks(tokens: Sequence[int], length: int, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The text in rows, and where it is hidden: at every `GAP`th token that is a word, and never at a row's edge."""
    rows_BT = np.reshape(tokens[: len(tokens) // length * length], (-1, length))
    spaced_T = (np.arange(length) % GAP == GAP // 2) & (np.arange(length) < length - 1)
    return rows_BT, spaced_T & np.isin(rows_BT, words)


def guess(lm: gptjax.LanguageModel, rows_BT: np.ndarray, hidden_BT: np.ndarray, words: np.ndarray) -> np.ndarray:
    shown_BT = np.where(hidden_BT, lm.tokenizer.vocab_size - 1, rows_BT)
    parts = [slice(first, first + 64) for first in range(0, len(rows_BT), 64)]
    return words[np.concatenate([lm.logits(shown_BT[part])[hidden_BT[part]][:, words].argmax(1) for part in parts])]


def count_baselines(
    train: Sequence[int], rows_BT: np.ndarray, hidden_BT: np.ndarray, words: np.ndarray
) -> dict[str, np.ndarray]:
    """The commonest word; and the word w with the highest P(w | left) P(right | w), by Witten and Bell's bigrams."""
    V = max(max(train), rows_BT.max()) + 1
    share_V = (np.bincount(train, minlength=V) + 1) / (len(train) + V)
    pairs_VV = np.zeros((V, V), np.float32)
    for pair, count in collections.Counter(itertools.pairwise(train)).items():
        pairs_VV[pair] = count
    kinds_V1 = np.maximum(1, np.count_nonzero(pairs_VV, axis=1, keepdims=True))
    follows_VV = (pairs_VV + kinds_V1 * share_V) / (pairs_VV.sum(axis=1, keepdims=True) + kinds_V1)
    neighbours = [(rows_BT[row, place - 1], rows_BT[row, place + 1]) for row, place in np.argwhere(hidden_BT)]
    return {
        "bigrams on both sides": words[[np.argmax(follows_VV[a, words] * follows_VV[words, b]) for a, b in neighbours]],
        "the commonest word": np.full(len(neighbours), words[share_V[words].argmax()]),
    }


def show(results: dict[str, Any], figure: Any) -> None:
    of = results["blanks"]
    right = {name: curve[max(curve)] for name, curve in results["curves"].items()} | results["baselines"]
    study.print_table(
        ["guessed by", f"right, of {of:,}", "share (95% interval)"],
        [[name, n, study.share(n, of)] for name, n in right.items()],
    )
    print(*results["filled"], sep="\n")

    axes = figure.subplots()
    for (name, curve), colour in zip(results["curves"].items(), (study.BLUE, study.ORANGE), strict=False):
        study.plot_shares(axes, {step: (n, of) for step, n in curve.items()}, colour, name)
    for (name, n), style in zip(results["baselines"].items(), ("--", ":"), strict=True):
        axes.axhline(n / of, color=study.GREY, linestyle=style, label=name)
    axes.set(xlabel="Step", ylabel="Held-out words filled in rightly", ylim=(0, None))
    figure.legend(loc="outside right center", frameon=False)


if __name__ == "__main__":
    parser = study.flags("masked_words", __doc__)
    parser.add_argument("--fill", action="append", help="a sentence with ___ for each missing word; it may repeat")
    study.run(parser, measure, show)
