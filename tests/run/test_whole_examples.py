"""A run on pairs: each example costs what it costs alone, in training, in validation and in `eval`."""

import json
import math
import random

import numpy as np
import pytest
from runs import metrics
from small_models import log_softmax

import gptjax
from gptjax.data import TrainLoader

pytestmark = pytest.mark.one_version
WINDOW, EOS = 16, 256


def write_pairs(path, count):
    draw = random.Random(count)
    pairs = [("".join(draw.choices("ABC", k=draw.randint(1, 5))), "é" + "x" * draw.randint(0, 3)) for _ in range(count)]
    path.write_text("".join(json.dumps({"question": q, "text": a}) + "\n" for q, a in pairs))
    return pairs


def alone(lm, pairs):
    """The nats of the answers and their end tokens, with a row for each pair, and how many tokens those are."""
    rows = np.array([[*(q + a).encode(), *[EOS] * WINDOW][: WINDOW + 1] for q, a in pairs])
    chosen = np.take_along_axis(log_softmax(lm.logits(rows[:, :-1])), rows[:, 1:, None], 2)[..., 0]
    scored = np.concatenate(
        [row[len(q) - 1 : len((q + a).encode())] for row, (q, a) in zip(chosen, pairs, strict=True)]
    )
    return -scored.sum(), len(scored)


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_a_packed_example_costs_what_it_does_alone(run_file, tmp_path, positions):
    pairs, held_out = write_pairs(tmp_path / "a.jsonl", 40), write_pairs(tmp_path / "b.jsonl", 39)
    data = {"source": tmp_path / "a.jsonl", "val_source": tmp_path / "b.jsonl", "prompt_field": "question"}
    data |= {"tokenizer": "byte", "document_masks": True}
    settings = {f"data.{key}": value for key, value in data.items()} | {"train.eval_tokens": 1000}
    settings |= {"model.positions": positions, "model.dropout": 0.0, "model.num_layers": 1, "model.init_std": 0.3}
    corpus = gptjax.prepare(gptjax.load_config(run_file, settings))
    rows = round(1 / TrainLoader(corpus, context_length=WINDOW, batch_size=1, seed=0).epochs(1))
    assert rows <= len(pairs) / 2
    settings |= {"train.batch_size": rows, "train.steps": 3}  # A step is an epoch.

    def train(**more):
        return gptjax.train(gptjax.load_config(run_file, settings | more), tmp_path / "run")

    paused = train(**{"train.stop_after": 2})
    lm = gptjax.load(tmp_path / "run")
    nats, tokens = alone(lm, held_out)
    expected = pytest.approx([nats / tokens, nats / (tokens - len(held_out)) / math.log(2)], abs=1e-5)
    result = lm.evaluate(corpus.path)
    assert [paused.val_loss, paused.val_bpb] == expected
    assert [result.loss, result.bits_per_byte] == expected
    assert (result.tokens, result.notes) == (tokens, ["This is the run's own measure."])
    with pytest.raises(gptjax.Error, match="cannot overlap"):
        lm.evaluate(corpus.path, stride=4)
    with pytest.raises(gptjax.Error, match=r"its data differs.*data.packing"):
        train(**{"data.packing": "stream"})

    train()
    assert metrics(tmp_path / "run")[-1]["loss"] == pytest.approx(np.divide(*alone(lm, pairs)), abs=1e-5)
    planned = gptjax.plan(gptjax.load_config(run_file, settings | {"data.source": corpus.path}), "v5e-1")
    assert (planned.epochs, planned.epochs_exact) == (3, True)
