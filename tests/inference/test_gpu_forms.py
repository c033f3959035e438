"""The forms of decoding that a GPU gets: each against its twin on the CPU, and what they lower to."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import CLASSIC, CONTEXT, LLAMA, log_softmax, random_text, small_model

from gptjax.inference.decoding import LONGEST_BURST, Decoder
from gptjax.inference.sampling import Sampler
from gptjax.model import Cache, Execution, build_model
from gptjax.ops import cache, int8, one_row
from gptjax.ops.mask import Mask

ONE_LAYER = dataclasses.replace(LLAMA, num_layers=1)
FILTERED = Sampler.create(0.9, 12, 0.95, seed=3)


def for_gpu(lm):
    twin = copy.copy(lm)
    twin.model = twin.causal_model = twin._decoding_model = build_model(lm.config, Execution(lm.dtype, platform="gpu"))
    return twin


@pytest.mark.parametrize(
    ("queries", "most_scores", "window"),
    [(1, 2**26, None), (5, 40 * 200, None), (5, 1, None), (1, 2**26, 64), (5, 1, 61), (5, 2**26, 1)],
)
def test_attention_over_all_slots_equals_that_over_the_used_ones(queries, most_scores, window, monkeypatch):
    """In 1, 2 and 6 blocks. The slots past a row's position hold what an earlier text left there."""
    monkeypatch.setattr(cache, "MOST_SCORES", most_scores)
    random = np.random.default_rng(0)
    q, (k, v) = np.float32(random.normal(size=(2, queries, 4, 8))), np.float32(random.normal(size=(2, 2, 2, 384, 8)))
    positions = np.int32([[0], [200]]) + np.arange(queries, dtype=np.int32)
    found = jax.jit(lambda *inputs: cache.attend_to_all(*inputs))(q, Cache(k, v), positions, Mask(window=window))
    np.testing.assert_allclose(
        found, jax.jit(cache.attend_to_used)(q, Cache(k, v), positions, Mask(window=window)), atol=1e-5
    )
    scores = np.einsum("bthe,bhse->bths", q, k.repeat(2, axis=1)) / 8**0.5
    behind = positions[..., None, None] - np.arange(384)
    weights = np.exp(log_softmax(np.where((behind >= 0) & (behind < (window or 384)), scores, -np.inf)))
    np.testing.assert_allclose(found, np.einsum("bths,bhse->bthe", weights, v.repeat(2, axis=1)), atol=1e-5)


def test_a_long_row_never_holds_all_its_scores():
    q, k = jax.ShapeDtypeStruct((1, 16384, 4, 8), "float32"), jax.ShapeDtypeStruct((1, 4, 16384, 8), "float32")
    lowered = jax.jit(cache.attend_to_all).lower(q, Cache(k, k), jax.ShapeDtypeStruct((1, 16384), "int32"))
    assert "x16384x1024xf32" in lowered.as_text() and "x16384x16384x" not in lowered.as_text()


@jax.jit
def chances_and_choices(sampler, logits):
    weights = None if sampler.temperature is None else sampler.weights(logits)
    return weights, sampler.choose(logits, jnp.arange(len(logits), dtype="uint32"), 5)


@pytest.mark.parametrize(
    "group",
    [
        [(0, 5, 0.5), (1, 1, None)],
        [(0.7, None, None), (1, 0, 1)],
        [(2, 7, None), (1, 2, None), (1, 10**12, None)],
        [(1, None, 0.6), (0.01, None, 0.9), (1, None, 1e-9)],
        [(1.5, 40, 0.8)],
    ],
)
def test_the_branchless_sampler_keeps_and_chooses_the_same_tokens(group):
    """Some rows have ties, and one has a single possible token. The settings of a group share a program."""
    logits = np.float32(np.random.default_rng(0).normal(0, 3, (40, 300)))
    logits[:10], logits[10, 1:] = np.rint(logits[:10]), -np.inf
    samplers = [Sampler.create(*settings, seed=seed) for seed, settings in enumerate(group)]
    assert len({jax.tree.structure(sampler.without_branches()) for sampler in samplers}) == 1
    for sampler in samplers:
        expected, found = (chances_and_choices(twin, logits) for twin in (sampler, sampler.without_branches()))
        np.testing.assert_array_equal(found[1], expected[1])
        if sampler.temperature:
            np.testing.assert_array_equal(found[0] > 0, expected[0] > 0)


def decoded(lm, lengths, limit, end_id=None):
    prompts = [lm.tokenizer.encode(random_text(length, seed=length)) for length in lengths]
    bursts = list(Decoder(lm.model, lm.params, prompts, limit, end_id).run(FILTERED, 0, LONGEST_BURST))
    return [[token for burst in bursts for token in burst[row]] for row in range(len(prompts))]


def test_bursts_of_a_fixed_length_make_the_same_tokens():
    """A burst is cut short by the limit, by a full context, and by an end token in one row."""
    lm, lengths = small_model(ONE_LAYER), [CONTEXT - 5, 9]
    twin, whole = for_gpu(lm), decoded(lm, lengths, 37)
    assert [len(row) for row in whole] == [37, 37] and decoded(twin, lengths, 37) == whole
    for end_id in {*whole[0][:8], *whole[1][:8]}:
        assert decoded(twin, lengths, 37, end_id) == decoded(lm, lengths, 37, end_id) != whole
    prompts, options = [random_text(9), "a"], {"temperature": 0.9, "top_k": 12, "top_p": 0.95, "seed": 3}
    stop = lm.generate(prompts, 30, **options)[0][6:8]
    assert twin.generate(prompts, 30, stop=stop, **options) == lm.generate(prompts, 30, stop=stop, **options)


def operations(parent):
    for region in parent.regions:
        for block in region.blocks:
            for operation in block.operations:
                yield operation.operation
                yield from operations(operation)


def decisions(traced, platform="cuda"):
    """The choices among branches, and the loops that do not simply count up to a constant."""
    found = []
    for operation in operations(traced.lower(lowering_platforms=(platform,)).compiler_ir().operation):
        if operation.name == "stablehlo.while":
            condition = [inner.operation.name for inner in operation.regions[0].blocks[0].operations]
            found += ["loop"] * (condition != ["stablehlo.constant", "stablehlo.compare", "stablehlo.return"])
        elif operation.name in ("stablehlo.case", "stablehlo.if") and len(operation.regions) > 1:
            # The choice of a platform has only constants in its branches.
            inside = {inner.name for inner in operations(operation)}
            found += ["choice"] * (inside != {"stablehlo.constant", "stablehlo.return"})
    return sorted(found)


@pytest.mark.parametrize(("rows", "quantize"), [(1, None), (2, "int8")])
def test_a_gpus_programs_leave_nothing_for_the_host_to_decide(rows, quantize):
    lm = for_gpu(small_model(CLASSIC, quantize))
    for traced in Decoder(lm.model, lm.params, [[0]] * rows, 100).trace(FILTERED):
        assert decisions(traced) == []


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_keep_the_loops_that_stop_early(platform):
    """Those of the burst, of attention, of top-k and of top-p."""
    lm = small_model(ONE_LAYER)
    model = build_model(lm.config, Execution(platform=platform))
    found = decisions(Decoder(model, lm.params, [[0]], 100).trace(FILTERED)[1], platform)
    assert found.count("choice") == 1 and found.count("loop") >= 4


@pytest.mark.parametrize("rows", [1, 2])
def test_products_tuned_for_cpus_are_plain_elsewhere(rows):
    x, w = np.ones((rows, 64), np.float32), np.ones((64, 8), np.float32)
    for traced in jax.jit(int8.product).trace(x, int8.quantize_matrix(w)), one_row.times_matrix.trace(x[:1], w):
        cpu, gpu = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
        assert "stablehlo.multiply" in cpu and "stablehlo.reduce" not in gpu and gpu.count("dot_general") == 1
        assert "stablehlo.add" in cpu and "stablehlo.add" not in gpu


def test_a_row_padded_to_two_gives_the_same_product():
    random = np.random.default_rng(0)
    x, w = np.float32(random.normal(size=(1, 64))), np.float32(random.normal(size=(64, 8)))
    for form in (one_row.as_two_rows, one_row.times_matrix):
        np.testing.assert_allclose(jax.jit(form)(x, w), x @ w, atol=1e-5)
