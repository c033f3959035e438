"""The ablation's second table: what `modern` adds to the blocks of the first, and what else was tried."""

from pathlib import Path
from typing import Any

import numpy as np

import gptjax

STEPS = 400
RECIPE = {"model.convolution": 4, "model.context_length": 128, "model.init_std": 0.06, "train.batch_size": 8}
RECIPE |= {"optimizer.learning_rate": 0.012, "optimizer.muon_rms": 0.4, "optimizer.decay_fraction": 0.7}
RECIPE |= {"optimizer.weight_decay": 0.1, "optimizer.ngram_decay": 0.7, "model.ngram_rows": 16_384}
CHANGES: dict[str, dict[str, Any]] = {
    "the recipe": {},
    "a quarter more steps": {"train.steps": STEPS * 5 // 4},
    "no convolution": {"model.convolution": 0},
    "no n-grams": {"model.ngram_length": 1},
    "neither, as in `portable`": {"model.convolution": 0, "model.ngram_length": 1},
    "a convolution before attention too": {"model.block": "two_convolutions"},
    "the embedding mixed into each layer": {"model.block": "embedding_mixed_in"},
    "the first layer's values mixed in": {"model.attention": "first_values"},
    "value embeddings": {"model.attention": "value_embeddings"},
    "a window of 32 in every other layer": {"model.sliding_window": 32, "model.window_pattern": "SL"},
    **{
        name: {"optimizer.name": "varied_muon", "optimizer.variation": variation}
        for name, variation in (
            ("4 times the rate for the embedding, 0.4 for the head", "groups"),
            ("NorMuon", "normuon"),
            ("cautious decay", "cautious"),
            ("momentum rising to 0.95", "momentum"),
        )
    },
}


def corpora(workdir: Path, quick: bool) -> dict[str, dict[str, Any]]:
    """These runs chose the recipe, so they never see the last tenth of Shakespeare, on which it is judged."""
    python = {"data.source": "python_stdlib", "data.tokenizer": "bpe", "data.vocab_size": 1024, "model.ngram_length": 3}
    if quick:
        return {"Python": {"data.source": "python_stdlib", "data.tokenizer": "byte", "model.convolution": 4}}
    corpus = gptjax.prepare(gptjax.load_config("shakespeare_fast"))
    (tokens,) = corpus.sources[0].read(np.zeros(1, int), corpus.train_tokens)
    (text := workdir / "shakespeare.txt").write_text(corpus.tokenizer.decode(tokens.tolist()))
    shakespeare = {"data.source": str(text), "model.ngram_length": 5}
    return {
        name: RECIPE | {"train.steps": STEPS} | own for name, own in (("Shakespeare", shakespeare), ("Python", python))
    }
