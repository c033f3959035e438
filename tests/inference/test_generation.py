"""Decoding with the cache, against the model run afresh for every token."""

import contextlib
import dataclasses

import jax
import pytest
from small_models import CLASSIC, CONTEXT, LETTERS, LLAMA, next_log_probs, random_text, small_model, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.inference import LanguageModel

MODERN = dataclasses.replace(LLAMA, qk_norm=True, mlp="relu2", head_bias=True)
PROMPTS = [random_text(length, seed=length) for length in (1, 9, 70)]


def uncached(lm, prompt, count):
    """Greedy text. Past the context, the oldest quarter is dropped, as the manual says."""
    window, new = lm.tokenizer.encode(prompt)[-CONTEXT:], []
    for _ in range(count):
        if len(window) > CONTEXT:
            del window[: CONTEXT // 4]
        new.append(int(next_log_probs(lm, window)[-1].argmax()))
        window.append(new[-1])
    return lm.tokenizer.decode(new)


@pytest.mark.optimized
@pytest.mark.parametrize("config, quantize", [(CLASSIC, None), (MODERN, None), (CLASSIC, "int8")])
def test_cached_uncached_and_batched_decoding_agree_within_and_past_the_context(config, quantize):
    lm = small_model(config, quantize)
    expected = [uncached(lm, prompt, 45) for prompt in PROMPTS]
    assert len(set("".join(expected))) > 3
    assert [lm.generate(prompt, 45, temperature=0) for prompt in PROMPTS] == expected
    assert lm.generate(PROMPTS, 45, temperature=0) == expected


def test_a_prompt_longer_than_the_context_keeps_its_end_and_says_so(capsys):
    prompt = random_text(CONTEXT + 30)
    assert small_model().generate(prompt, 5, temperature=0) == uncached(small_model(), prompt[30:], 5)
    assert "110 tokens" in capsys.readouterr().err


def test_an_empty_prompt_starts_from_the_end_token_or_a_line_break():
    assert small_model().generate("", 9, temperature=0) == uncached(small_model(), "\n", 9)
    lm = LanguageModel(stored_model(tokenizer=CharTokenizer(LETTERS[:-1], eos=True)))
    assert lm.generate("", 1, temperature=0) == lm.tokenizer.decode([next_log_probs(lm, [28]).argmax()])


def test_a_start_token_goes_before_every_prompt():
    lm = LanguageModel(stored_model(start_id=LETTERS.index("q")))
    assert lm.generate("ab", 12, temperature=0) == uncached(lm, "qab", 12) != uncached(lm, "ab", 12)
    assert lm.generate("", 12, temperature=0) == uncached(lm, "q", 12)


def test_the_end_token_ends_each_sample_on_its_own():
    endless = small_model().generate(PROMPTS, 60, seed=1, temperature=3)
    lm = LanguageModel(stored_model(tokenizer=CharTokenizer(LETTERS[:-1], eos=True)))  # The end token replaces "é".
    lm.tokenizer.encode = small_model().tokenizer.encode
    ended = lm.generate(PROMPTS, 60, seed=1, temperature=3)
    assert ended == [text.partition("é")[0] for text in endless] and len(set(map(len, ended))) == 3


def test_a_sample_ends_before_its_first_stop_string():
    texts = small_model().generate(PROMPTS, 40, seed=2)
    stops = [texts[0][20:23], texts[1][7:11]]
    expected = [text[: min(at for stop in stops if (at := (text + stop).index(stop)) >= 0)] for text in texts]
    assert small_model().generate(PROMPTS, 40, seed=2, stop=stops) == expected != texts


def test_streaming_yields_the_same_text_a_token_at_a_time():
    assert list(small_model().stream("ab", 30, seed=3)) == list(small_model().generate("ab", 30, seed=3))


@pytest.mark.optimized
def test_seeds():
    def draw(seed, **options):
        return small_model().generate(["ab"] * 4, 30, seed=seed, **options)

    assert draw(0) == draw(0) == draw(0, batch_size=1) and len(set(draw(0))) == 4
    assert not set(draw(0)) & set(draw(1)) and draw(None) != draw(None)


@pytest.mark.optimized
@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"temperature": 1e-20}])
def test_settings_that_leave_only_the_best_token(options):
    assert small_model().generate("ab", 20, **options) == uncached(small_model(), "ab", 20)


@pytest.mark.parametrize("options", [{"top_k": 10**12}, {"top_k": len(LETTERS)}, {"top_k": 0}, {"top_p": 1}])
def test_settings_that_limit_nothing(options):
    assert small_model().generate("ab", 40, seed=4, **options) == small_model().generate("ab", 40, seed=4)


@contextlib.contextmanager
def traces():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("/compile/" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_new_lengths_and_settings_compile_nothing():
    small_model().generate("ab", 2)
    with traces() as events:
        for length in (0, 1, 5, 33, 64, 65, CONTEXT, 200):
            small_model().generate(random_text(length), length + 1, temperature=length / 50, top_k=length, top_p=0.9)
        list(small_model().stream("abc", 3, stop="x"))
        assert not events
        jax.jit(lambda x: x + 1)(0)
        assert events


def test_nothing_in_gives_nothing_out():
    assert small_model().generate([]) == [] and small_model().generate("ab", 0) == ""


@pytest.mark.parametrize(
    "options, message",
    [
        ({"prompt": "ab€"}, "'€'"),
        ({"prompt": [1, 2]}, "not int"),
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_k": -1}, "top_k=-1"),
        ({"top_p": 1.5}, "top_p=1.5"),
        ({"seed": -1}, "seed=-1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens=2.5"),
        ({"stop": ""}, "stop string is empty"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"topk": 3}, "no option topk"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gptjax.Error, match=message):
        small_model().generate(**options)
