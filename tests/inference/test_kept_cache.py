"""A decoder that goes on from an earlier one's cache, and the repetition penalty: each against uncached logits."""

import dataclasses

import numpy as np
import pytest
from small_models import LLAMA, random_text, small_model, watch_prefills

import gptjax
from gptjax.inference import decoding
from gptjax.inference.decoding import Decoder
from gptjax.inference.sampling import Sampler
from gptjax.model import Execution, build_model

WINDOWED = {"d_model": 32, "context_length": 128, "sliding_window": 20, "window_pattern": "SL"}
RECURRENT = WINDOWED | {"num_layers": 1, "window_pattern": "S", "block": "remembering"}
PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.slow)]


@pytest.fixture(scope="module", autouse=True)
def registered():
    @gptjax.register("block", "remembering")
    def remembering(layer, x_BTD):
        x_BTD += layer.scan("sum", lambda s, x: (0.9 * s + x, 0.9 * s + x), 0 * x_BTD[:, 0], x_BTD)
        return x_BTD + layer.history("recent", x_BTD, 3)[:, :, 0] + layer.attention(layer.norm("norm", x_BTD))


class Turns:
    def __init__(self, config, platform, monkeypatch):
        self.lm = small_model(dataclasses.replace(LLAMA, **config))
        self.decoder, self.prefilled = None, watch_prefills(monkeypatch)
        self.model = build_model(self.lm.config, Execution(platform=platform))

    def text(self, length):
        return self.lm.tokenizer.encode(random_text(length, seed=length))

    def greedy(self, tokens, count, penalty=1.0):
        """By whole passes without a cache."""
        tokens, context = list(tokens), self.lm.config.context_length
        for _ in range(count):
            logits = self.lm.logits([tokens + [0] * (context - len(tokens))])[0, len(tokens) - 1].copy()
            logits[tokens] = np.minimum(logits[tokens] / penalty, logits[tokens] * penalty)
            tokens.append(int(logits.argmax()))
        return tokens[-count:]

    def start(self, prompt, count, end=None, penalty=None):
        self.prefilled.clear()
        self.decoder = Decoder(self.model, self.lm.params, [prompt], count, end, self.decoder)
        return self.decoder.run(Sampler.create(0, None, None, 0, penalty), 0, 3)

    def check(self, prompt, count=7, end=False):
        """Returns the whole text. With `end`, the token that is the last to appear ends it."""
        expected = self.greedy(prompt, count)
        end = max(expected, key=expected.index) if end else None
        made = [token for burst in self.start(prompt, count, end) for token in burst[0]]
        assert made == (expected if end is None else expected[: expected.index(end)])
        return prompt + made


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("config", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])
def test_only_what_follows_the_common_tokens_is_prefilled(config, platform, monkeypatch):
    """After a limit, an end token, a changed token and a shorter text. A GPU needs room for its longer piece."""
    turns = Turns(config | {"context_length": 128 if platform == "cpu" else 1100}, platform, monkeypatch)
    text = turns.check(turns.text(25))
    text, last = turns.check(text + turns.text(9), end=True), text[-1]
    assert turns.prefilled == [last, *turns.text(9)[:-1]]
    text = turns.check(text + turns.text(4))
    assert turns.prefilled == turns.text(4)[:-1]
    rewritten = [*text[:28], (text[28] + 1) % 20, *text[29:]]
    for prompt, kept in (rewritten, 28), (rewritten[:15], 14):
        turns.check(prompt)
        assert turns.prefilled == prompt[kept if config is WINDOWED else 0 : -1]


@pytest.mark.parametrize("config", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])
def test_the_cache_grows_fills_and_slides(config, monkeypatch):
    monkeypatch.setattr(decoding, "CACHED_TOKENS", 64)
    turns = Turns(config, "cpu", monkeypatch)
    text = turns.check(turns.text(40))
    assert turns.decoder._caches[0]["attention"].k_BKSE.shape[2] == 64
    text = turns.check(text + turns.text(30))
    assert len(turns.prefilled) == 30 and turns.decoder._caches[0]["attention"].k_BKSE.shape[2] == 128
    text = turns.check(text + turns.text(20))  # A piece from here would overhang the cache.
    list(turns.start(text, 40))
    turns.check(text)


def test_long_pieces_are_taken_where_they_pay_and_fit(monkeypatch):
    turns = Turns(WINDOWED | {"context_length": 1024}, "cpu", monkeypatch)
    lengths, piece = [], Decoder._piece
    monkeypatch.setattr(Decoder, "_piece", lambda *arguments: lengths.append(arguments[-1]) or piece(*arguments))
    text = []
    for new, expected in (230, [256]), (40, [64]), (250, [256]), (440, [64] * 7):  # Longer ones would overhang.
        text = turns.check(text + turns.text(new), count=2)
        assert lengths == expected
        lengths.clear()
    turns.check(turns.text(460), count=2)
    assert lengths == [512]


@pytest.mark.parametrize("config", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])
@pytest.mark.parametrize("where", ["between bursts", "in a prefill", "in a launch", "in a wait"])
def test_an_interrupted_run_leaves_nothing_wrong(config, where, monkeypatch):
    turns = Turns(config, "cpu", monkeypatch)
    prompt = turns.check(turns.text(25)) + turns.text(9)
    bursts, program = turns.start(prompt, 20), decoding.program

    class Unready:
        def __array__(self, *_, **__):
            raise KeyboardInterrupt

    def interrupted(function, tuning):
        def run(*arguments):
            result = program(function, tuning)(*arguments)
            if where == "in a wait":
                return Unready(), result[1]
            raise KeyboardInterrupt

        return run

    if where != "in a prefill":
        prompt = prompt + next(bursts)[0]
    if where != "between bursts":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(decoding, "program", interrupted)
            next(bursts)
    turns.check(prompt + turns.text(5))
    kept = where == "between bursts" or (where == "in a wait" and config is WINDOWED)
    assert len(turns.prefilled) == (5 if kept else len(prompt) + 4)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_penalty_counts_the_prompt_and_what_was_made(platform, monkeypatch):
    turns = Turns(WINDOWED, platform, monkeypatch)
    prompt = turns.text(6)
    for penalty in 1.3, 4:
        made = [token for burst in turns.start(prompt, 20, penalty=penalty) for token in burst[0]]
        assert made == turns.greedy(prompt, 20, penalty) != turns.greedy(prompt, 20)
