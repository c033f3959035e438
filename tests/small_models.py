"""Models with random weights, small enough to compile in a moment, whose output depends on all of their input."""

import dataclasses
import functools
import random

import numpy as np

from gptjax.config import ModelConfig
from gptjax.data.tokenizers.conventions import TEMPLATE, Conventions
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.inference import LanguageModel, decoding, programs, scoring
from gptjax.storage.stored import StoredModel, part_specs

LETTERS = "\n abcdefghijklmnopqrstuvwxyzé"
CONTEXT = 80  # More than a block of the cache or a piece of a prefill, and a multiple of neither.
CHAT_CONTEXT = 256
CLASSIC = ModelConfig(num_layers=2, d_model=128, num_heads=4, d_ff=48, context_length=CONTEXT, tie_embeddings=True)
LLAMA = dataclasses.replace(
    CLASSIC,
    **{"norm": "rmsnorm", "positions": "rope", "mlp": "swiglu", "num_kv_heads": 2, "tie_embeddings": False},
    **{"norm_bias": False, "mlp_bias": False, "attention_out_bias": False},
)


def stored_model(config=CLASSIC, tokenizer=None, start_id=None, **changes):
    tokenizer = tokenizer or CharTokenizer(LETTERS, eos=False)
    config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size, **changes)

    def read(name, layer):
        spec = part_specs(config, layer is not None)[name]
        noise = np.random.default_rng([*name.encode(), 0 if layer is None else layer + 1]).normal(size=spec.shape)
        std = 1.5 * spec.shape[0] ** -0.5 if spec.role == "matrix" else 0.1
        return np.float32(std * noise + (spec.role == "norm"))

    return StoredModel(config, tokenizer, read, start_id=start_id)


@functools.cache
def small_model(config=CLASSIC, quantize=None):
    return LanguageModel(stored_model(config).quantized(quantize))


@functools.cache
def chat_model():
    tokenizer = CharTokenizer(LETTERS, eos=True)
    turns = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.conventions = Conventions({TEMPLATE: turns + "{% if add_generation_prompt %}a {% endif %}"})
    return LanguageModel(stored_model(LLAMA, tokenizer, d_model=32, context_length=CHAT_CONTEXT))


def random_text(length, seed=0):
    return "".join(random.Random(seed).choices(LETTERS, k=length))


def log_softmax(x):
    x = np.float64(x) - np.max(x, axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def next_log_probs(lm, tokens):
    """After each token, from one uncached pass, padded so that every call has one shape."""
    return log_softmax(lm.logits([[*tokens, *[0] * (CONTEXT - len(tokens))]])[0, : len(tokens)])


def same_weights(a, b):
    """Whether two stored models hold the same bits."""

    def arrays(model):
        for layer in model.parts:
            for name in model.specs(layer):
                weight = model.read(name, layer)
                for x in weight if isinstance(weight, tuple) else [weight]:
                    yield name, None if x is None else (x.dtype, x.shape, x.tobytes())

    return list(arrays(a)) == list(arrays(b))


def watch_temporaries(monkeypatch):
    """A list that gains the bytes of temporaries of each program that decodes or scores from now on."""
    sizes = []

    def measured(function, tuning):
        def run(model, *arguments):
            compiled = programs.program(function, tuning).lower(model, *arguments).compile()
            sizes.append(compiled.memory_analysis().temp_size_in_bytes)
            return compiled(*arguments)

        return run

    monkeypatch.setattr(decoding, "program", measured)
    monkeypatch.setattr(scoring, "program", measured)
    return sizes


def watch_prefills(monkeypatch):
    """A list that gains the tokens of each first row that is prefilled from now on."""
    tokens, program = [], decoding.program

    def watched(function, tuning):
        def run(model, params, tokens_BT, *others):
            tokens.extend(token for token in tokens_BT[0].tolist() if token >= 0)
            return program(function, tuning)(model, params, tokens_BT, *others)

        return run if function is decoding._prefill else program(function, tuning)

    monkeypatch.setattr(decoding, "program", watched)
    return tokens
