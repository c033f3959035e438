"""The three tools against NumPy and formulas on a tiny model, and the study on GPT-2 against transformers."""

import json

import jax
import numpy as np
import pytest
from hub import run_study_of_gpt2
from small_models import CLASSIC, log_softmax, small_model

import gptjax
from experiments.inside_gpt2 import extension
from experiments.inside_gpt2.__main__ import echoes, other_heads

H, E, PERIOD = CLASSIC.num_heads, CLASSIC.d_model // CLASSIC.num_heads, 6
TOKENS = np.tile(np.random.default_rng(0).integers(29, size=(3, PERIOD)), 2)
T = TOKENS.shape[1]


def by_numpy(params, removed=(), rest=None):
    """GPT-2's forward pass: log-probabilities at each depth, attention maps, and the mean values of first tokens."""
    params = jax.tree.map(np.float64, jax.device_get(params))

    def norm(w, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w["scale"] + w["bias"]

    def linear(w, x):
        return x @ w["kernel"] + w.get("bias", 0)

    stream, maps, firsts = [params["token_embedding"][TOKENS] + params["position_embedding"][:T]], [], []
    for layer, w in enumerate(params["blocks"]):
        x = stream[-1]
        y = norm(w["attention_norm"], x)
        q, k, v = (linear(w["attention"][name], y).reshape(-1, T, H, E) for name in ("query", "key", "value"))
        maps.append(np.exp(log_softmax(np.where(np.tri(T), np.einsum("bthe,bshe->bhts", q, k) / E**0.5, -np.inf))))
        mixed = np.einsum("bhts,bshe->bthe", maps[-1], v)
        firsts.append(v[:, 0].mean(0))
        for head in (head for each, head in removed if each == layer):
            mixed[:, :, head] = rest[layer][head]
        x = x + linear(w["attention"]["out"], mixed.reshape(x.shape))
        y = linear(w["mlp"]["up"], norm(w["mlp_norm"], x))
        stream.append(x + linear(w["mlp"]["down"], y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))))
    logits = norm(params["final_norm"], np.array(stream)) @ params["token_embedding"].T
    return log_softmax(logits), np.array(maps), np.array(firsts)


def losses(log_probs_LBTV):
    return -np.take_along_axis(log_probs_LBTV[:, :, :-1], TOKENS[None, :, 1:, None], -1)[..., 0]


@pytest.mark.one_version
def test_the_lens_reads_each_depth():
    lens, (log_probs, _, _) = extension.logit_lens(small_model(), TOKENS), by_numpy(small_model().params)
    choices = log_probs[:, :, :-1].argmax(-1)
    np.testing.assert_allclose(lens["loss"], losses(log_probs).mean(-1), atol=1e-4)
    np.testing.assert_allclose(lens["right"], (choices == TOKENS[:, 1:]).mean(-1))
    np.testing.assert_allclose(lens["agrees"], (choices == choices[-1]).mean(-1))


@pytest.mark.one_version
def test_the_score_is_the_attention_to_the_token_after_the_earlier_occurrence():
    lm = small_model()
    _, maps, _ = by_numpy(lm.params)
    expected = np.mean([maps[..., PERIOD + first, first + 1] for first in range(PERIOD)], axis=(0, 2))
    np.testing.assert_allclose(extension.induction_scores(lm, TOKENS, PERIOD), expected, atol=1e-5)
    even = extension.induction_scores(lm.with_params(jax.tree.map(np.zeros_like, lm.params)), TOKENS, PERIOD)
    np.testing.assert_allclose(even, np.mean(1 / np.arange(PERIOD + 1, T + 1)), atol=1e-6)
    with pytest.raises(gptjax.Error, match="same 5 tokens twice"):
        extension.induction_scores(lm, TOKENS, 5)


@pytest.mark.one_version
@pytest.mark.parametrize("at_rest", [False, True])
def test_removed_heads_give_a_constant_and_the_model_is_left_alone(at_rest):
    lm, heads = small_model(), [(0, 1), (0, 3), (1, 2)]
    whole, _, firsts = by_numpy(lm.params)
    whole, expected = losses(whole)[-1], losses(by_numpy(lm.params, heads, firsts * at_rest)[0])[-1]
    assert np.abs(whole - expected).max() > 0.1
    edited = extension.without_heads(lm, heads, extension.resting_outputs(lm, TOKENS) if at_rest else None)
    np.testing.assert_allclose(extension.token_losses(edited, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(extension.token_losses(lm.with_params(lm.params), TOKENS), whole, atol=1e-4)
    with pytest.raises(gptjax.Error, match=r"no head 1\.4"):
        extension.without_heads(lm, [(1, H)])


@pytest.mark.one_version
def test_a_control_has_as_many_other_heads_in_each_layer():
    random, heads = np.random.default_rng(0), [(5, 0), (7, 1), (5, 3)]
    draws = {tuple(sorted(other_heads(heads, 4, random))) for _ in range(30)}
    assert draws == {((5, 1), (5, 2), (7, head)) for head in (0, 2, 3)}
    with pytest.raises(gptjax.Error, match="too few other heads"):
        other_heads([(0, 0), (0, 1)], 3, random)


@pytest.mark.one_version
def test_an_echo_is_a_pair_that_came_before():
    assert echoes(np.array([[1, 2, 1, 3, 1, 2], [2, 1, 7, 7, 7, 3]])).tolist() == [[0, 0, 0, 0, 1], [0, 0, 0, 1, 0]]


@pytest.mark.slow
@pytest.mark.optimized
def test_gpt2_copies_with_five_heads(tmp_path, data_file):
    """The expected values are those of transformers 5.27.1 on PyTorch 2.13, in float32, with hooks on the heads."""
    run_study_of_gpt2("inside_gpt2", tmp_path, data_file)
    results = json.loads((tmp_path / "results.json").read_text())

    lens = [49.293, 9.387, 8.696, 8.216, 7.92, 7.622, 6.772, 6.32, 5.411, 5.205, 4.77, 3.513, 2.568]
    assert results["lens"]["loss"] == pytest.approx(lens, abs=2e-3)
    scores = {(layer, head): results["scores"][layer][head] for layer, head in results["heads"]}
    expected = {(7, 10): 0.9174, (5, 5): 0.9153, (6, 9): 0.8849, (5, 1): 0.8757, (7, 2): 0.8044}
    assert scores == pytest.approx(expected, abs=1e-3)
    zeroed, at_rest = results["removed"].values()
    found = [[each["repeats"], each["text"]] for each in (results["whole"], zeroed["induction"], at_rest["induction"])]
    np.testing.assert_allclose(found, [[0.3610, 2.5683], [3.5445, 3.8062], [7.9408, 2.6043]], atol=2e-3)
    assert all(draw["repeats"] < 1 and draw["text"] < 2.7 for draw in zeroed["others"] + at_rest["others"])
