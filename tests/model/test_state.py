"""State along the sequence: against NumPy, across documents, and through every way of decoding."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extended import assert_close, manual_code
from small_models import CLASSIC, CONTEXT, next_log_probs, random_text, stored_model

import gptjax
from gptjax.config import ModelConfig
from gptjax.inference import LanguageModel
from gptjax.inference.decoding import Decoder
from gptjax.inference.sampling import Sampler
from gptjax.model import GPT, Execution, build_model
from gptjax.ops.cache import Cache

SEGMENTS = np.array([[0, 0, 0, 0, 0, 1, 2, 2, 2], [4, 4, 4, 4, 4, 4, 4, 7, 7]])


@pytest.fixture(scope="module", autouse=True)
def registered():
    manual = {"jax": jax, "jnp": jnp}
    exec(manual_code()[1], manual)

    @gptjax.register("block", "watched")
    def watched(layer, x_BTD):
        ids_BT = layer.tokens_BT + 1
        layer.sow("seen", "history", layer.history("ids", ids_BT, 3))
        layer.sow("seen", "sums", layer.scan("sum", lambda s, x: (2 * s + x, 2 * s + x), ids_BT[:, 0] * 0 + 1, ids_BT))
        return x_BTD

    @gptjax.register("block", "stateful")
    def stateful(layer, x_BTD):
        x_BTD += layer.history("recent", x_BTD, 4)[:, :, 0] + 3 * manual["moving_average"](layer, x_BTD)
        return x_BTD + layer.attention(layer.norm("a", x_BTD)) + layer.attention(layer.norm("b", x_BTD), "second")

    gptjax.register("block", "shifted")(lambda layer, x: x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1])
    gptjax.register("mlp", "ahead")(lambda layer, x: jnp.roll(x, -1, axis=1))


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(stored_model(CLASSIC, block="stateful", d_model=32, sliding_window=20, window_pattern="SL"))


@pytest.mark.parametrize("segments", [None, SEGMENTS])
def test_history_and_scan_start_afresh_with_each_document(segments):
    model = GPT(ModelConfig(num_layers=1, d_model=8, vocab_size=30, block="watched"))
    tokens = np.arange(18).reshape(2, 9)
    params = model.initial_params(jax.random.key(0))
    seen = model.forward(params, tokens, segments_BT=segments, mutable=["seen"])[1]["seen"]
    for row, at in np.ndindex(2, 9):
        ids = [tokens[row, t] + 1 for t in range(at + 1) if segments is None or segments[row, t] == segments[row, at]]
        assert seen["history"][0][0, row, at].tolist() == [0, 0, *ids][-3:]
        assert seen["sums"][0][0, row, at] == np.polyval([1, *ids], 2)


def greedy(lm, prompts, count):
    bursts = list(Decoder(lm.model, lm.params, prompts, count).run(Sampler.create(0, None, None, 0), 0, 5))
    return [[token for burst in bursts for token in burst[row]] for row in range(len(prompts))]


@pytest.mark.parametrize(
    ("platform", "lengths"),
    [
        ("cpu", [70, 1, 17]),
        pytest.param("cpu", [66], marks=pytest.mark.slow),
        pytest.param("gpu", [CONTEXT - 3, 9], marks=pytest.mark.slow),
    ],
)
def test_decoding_follows_the_logits_through_padding_and_a_full_context(lm, platform, lengths):
    twin = copy.copy(lm)
    twin.model = build_model(lm.config, Execution(platform=platform))
    prompts = [lm.tokenizer.encode(random_text(length, seed=length)) for length in lengths]
    for window, made in zip(prompts, greedy(twin, prompts, 24), strict=True):
        assert len(made) == 24
        for token in made:
            window = window[CONTEXT // 4 :] if len(window) > CONTEXT else window
            chances = next_log_probs(lm, window)[-1]
            assert chances[token] == pytest.approx(chances.max(), abs=1e-4)
            window = [*window, token]


@pytest.mark.one_version
def test_pieces_through_the_cache_give_the_whole_texts_activations(lm):
    tokens, forward = np.array([lm.tokenizer.encode(random_text(40))]), jax.jit(lm.model.forward)
    caches, pieces = lm.model.empty_caches(1, 40), []
    for start in range(0, 40, 2):  # Fewer tokens at a time than the history holds.
        x, _, caches = forward(
            lm.params, tokens[:, start : start + 2], positions_BT=np.array([[start, start + 1]]), caches=caches
        )
        pieces.append(x)
    assert_close(np.concatenate(pieces, axis=1), forward(lm.params, tokens)[0], atol=1e-4)


def test_the_state_does_not_grow_with_the_text(lm):
    short, long = (jax.tree.map(np.shape, lm.model.empty_caches(2, slots)[0]) for slots in (64, 128))
    assert short["recent"] == long["recent"] == (2, 3, 32) and short["mean"] == long["mean"] == (2, 32)
    assert long["attention"] == long["second"] == Cache((2, 4, 128, 8), (2, 4, 128, 8))


@pytest.mark.one_version
def test_a_list_of_plain_caches_still_decodes():
    model, tokens = GPT(dataclasses.replace(CLASSIC, d_model=16, vocab_size=9)), np.arange(6)[None]
    params, caches = jax.jit(model.initial_params)(jax.random.key(0)), Cache.empty(model.config, 1, 6)
    x, _, caches = jax.jit(model.forward)(params, tokens, positions_BT=tokens, caches=caches)
    assert isinstance(caches[1], Cache) and caches[1].k_BKSE[:, :, :6].all()
    assert_close(x, jax.jit(model.forward)(params, tokens)[0])


@pytest.mark.one_version
def test_a_part_that_mixes_positions_by_itself_scores_rightly_and_refuses_to_generate():
    lm, texts = LanguageModel(stored_model(CLASSIC, block="shifted")), [random_text(9), random_text(12, seed=1)]
    for text, scores in zip(texts, lm.score(texts), strict=True):
        ids = lm.tokenizer.encode(text)
        assert_close(scores, next_log_probs(lm, ids)[np.arange(len(ids) - 1), ids[1:]], atol=1e-4)
    with pytest.raises(gptjax.Error, match=r"model.block=shifted.*layer.history or layer.scan"):
        lm.generate("a")


@pytest.mark.one_version
def test_a_part_that_looks_ahead_refuses_to_score():
    with pytest.raises(gptjax.Error, match=r"model.mlp=ahead, a token sees those after it"):
        LanguageModel(stored_model(CLASSIC, mlp="ahead")).score("abc")
