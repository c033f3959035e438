"""The distribution that tokens are drawn from, and the text that they become."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptjax.data.tokenizers.kinds import ByteTokenizer, WordTokenizer
from gptjax.inference.continuation import Continuation
from gptjax.inference.sampling import Sampler

LOGITS = np.float32(np.random.default_rng(0).normal(0, 2, 300))
choose = jax.jit(Sampler.choose)


def by_sorting(temperature, top_k, top_p):
    chances = np.exp(np.float64(LOGITS) / temperature)
    order = np.argsort(-chances)
    chances[order[top_k or len(order) :]] = 0
    chances /= chances.sum()
    chances[order[np.cumsum(chances[order]) - chances[order] >= (top_p or 2)]] = 0
    return chances / chances.sum()


@pytest.mark.optimized
@pytest.mark.parametrize("settings", [(1, None, None), (0.5, None, None), (2, 7, None), (1, None, 0.6), (1.5, 40, 0.8)])
def test_draws_follow_the_distribution(settings):
    expected, count = by_sorting(*settings), 6000
    drawn = choose(Sampler.create(*settings, seed=0), np.tile(LOGITS, (count, 1)), np.arange(count, dtype="uint32"), 0)
    counts = np.bincount(drawn, minlength=len(LOGITS))
    assert not counts[expected == 0].any() and counts[expected > 0.002].all()
    assert (np.abs(counts - count * expected) <= 4 * np.sqrt(count * expected) + 1).all()


@pytest.mark.optimized
def test_greedy_takes_the_first_of_equals():
    logits = np.float32([[0, 3, 3, 1], [-np.inf, -5, -6, -4]])
    assert choose(Sampler.create(0, None, None, 0), logits, np.zeros(2, "uint32"), 0).tolist() == [1, 3]


def test_a_character_split_across_tokens_comes_whole():
    continuation = Continuation(ByteTokenizer(), list("é".encode()), [])
    assert [continuation.add([byte]) for byte in "a🙂é".encode()] == ["a", "", "", "", "🙂", "", "é"]
    assert continuation.add([0xF0, 0x9F]) == "" and continuation.add([], last=True) == "\ufffd"


@given(st.text("abé🙂", max_size=12), st.lists(st.text("abé🙂", min_size=2, max_size=2), max_size=2), st.integers(1, 5))
def test_no_part_of_a_stop_string_is_ever_shown(text, stops, burst):
    continuation, tokens = Continuation(ByteTokenizer(), [256], stops), list(text.encode())
    shown = "".join(continuation.add(tokens[at : at + burst]) for at in range(0, len(tokens), burst))
    ends = [text.index(stop) for stop in stops if stop in text]
    assert shown + continuation.add([], last=True) == text[: min(ends, default=None)]


def test_a_continuation_keeps_the_space_after_the_prompt():
    assert Continuation(WordTokenizer(["cat", "sat"], False, False), [0], []).add([1, 0], last=True) == " sat cat"
