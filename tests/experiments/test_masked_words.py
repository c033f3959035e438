"""The masked-words extension, and the baselines that it is held against."""

import importlib

import jax
import numpy as np
import pytest
from small_models import stored_model

import gptjax
from gptjax.config import Config, build, resolve
from gptjax.data.tokenizers.kinds import WordTokenizer
from gptjax.inference import LanguageModel
from gptjax.ops.cross_entropy import Head

V, T = 100, 40


@pytest.fixture(scope="module")
def extension():
    return importlib.reload(importlib.import_module("experiments.masked_words.extension"))


def examples(extension, rows, **overrides):
    settings = {"train.objective": "masked_words", "model.vocab_size": V, "model.context_length": T} | overrides
    objective = extension.MaskedWords(resolve(build(Config, gptjax.load_config("tiny", settings))))
    tokens = np.random.default_rng(0).integers(V, size=(rows, T + 1), dtype=np.int32)
    batch = gptjax.Batch(tokens[:, :-1], tokens[:, 1:], np.ones((rows, T), np.float32), None)
    return (
        objective,
        batch,
        jax.device_get(jax.jit(objective.examples)(batch, jax.random.split(jax.random.key(0), rows))),
    )


def test_tokens_are_hidden_in_berts_proportions(extension):
    _, batch, (inputs, targets, weights, _) = examples(extension, 2000)
    chosen = weights == 1
    assert (targets == batch.inputs_BT).all() and (inputs == targets)[~chosen].all()
    assert not (targets[chosen] == V - 1).any()
    np.testing.assert_allclose(chosen.mean(axis=0), 0.15, atol=0.03)
    blanked, left = np.mean(inputs[chosen] == V - 1), np.mean((inputs == targets)[chosen])
    np.testing.assert_allclose([chosen.mean(), blanked, left], [0.15, 0.8, 0.1], atol=0.012)


def test_the_loss_is_that_of_the_chosen_tokens(extension):
    objective, _, batch = examples(extension, 8, **{"train.mask_rate": 0.5})
    random = np.random.default_rng(1)
    x, table = random.normal(size=(8, T, 4)).astype(np.float32), random.normal(size=(V, 4)).astype(np.float32)
    logits = x @ table.T
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, batch.targets_BT[..., None], -1)[..., 0]
    assert jax.jit(objective.loss)(x, Head(table), batch) == pytest.approx((losses * batch.weights_BT).sum(), rel=1e-5)


def test_padding_is_never_a_target(extension):
    objective, batch, _ = examples(extension, 2)
    batch.weights_BT[1] = 0
    weights = jax.jit(objective.examples)(batch, jax.random.split(jax.random.key(0))).weights_BT
    assert weights[0].any() and not weights[1].any()


def test_a_rate_that_hides_nothing_is_refused(extension):
    with pytest.raises(gptjax.Error, match="between 0 and 1"):
        examples(extension, 1, **{"train.mask_rate": 0})


def test_a_token_sees_both_ways_and_only_words_fill_blanks(extension):
    tokenizer = WordTokenizer([",", "7", "cat", "sat"], unk=True, eos=True)
    lm = LanguageModel(stored_model(tokenizer=tokenizer, attention="two_way", num_layers=1))
    one, other = lm.logits([[2, 3, 2]])[0], lm.logits([[2, 3, 0]])[0]
    assert np.abs(one[0] - other[0]).max() > 0.01
    best = 2 + lm.logits([[4, 5, 3]])[0, 1, 2:4].argmax()
    assert extension.fill_in(lm, "dog ___ sat") == f"dog [{tokenizer.words[best]}] sat"
    assert set(extension.fill_in(lm, "___ ___ ___").split()) <= {"[cat]", "[sat]"}
    with pytest.raises(gptjax.Error, match="nothing to fill in"):
        extension.fill_in(lm, "cat___")


def test_the_baselines_count_the_training_text(extension):
    from experiments.masked_words.__main__ import blanks, count_baselines

    words, (stop, the, cat, dog, purrs, barks) = np.arange(1, 6), range(6)
    train = [the, cat, purrs, stop] * 5 + [the, dog, barks, stop] * 2 + [the]
    test = [stop] * 3 + [the, dog, barks, stop, stop] + [stop] * 3 + [the, cat, purrs, stop, stop] + [stop] * 9
    rows, hidden = blanks(test, 8, words)
    assert rows[hidden].tolist() == [dog, cat]
    bigrams, commonest = count_baselines(train, np.where(hidden, stop, rows), hidden, words).values()
    assert (bigrams.tolist(), commonest.tolist()) == ([dog, cat], [the, the])
