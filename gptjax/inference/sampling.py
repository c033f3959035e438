"""Chooses the next token from logits: after any penalty, greedy or at a temperature within top-k and top-p."""

import math
import secrets
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.system.errors import require, require_count

_GROUP = 256
_BITS = 30  # Floats from 0 to 1 fit in these, and are ordered as their bits are.
_DIGIT_BITS = 5


class Sampler(NamedTuple):
    """The settings are arrays to the compiled loop, so that changing one compiles nothing."""

    temperature: Any
    top_k: Any
    top_p: Any
    seed: Any
    repetition_penalty: Any = None  # None when it is off, so that the loop does none of its work.

    @classmethod
    def create(
        cls,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        repetition_penalty: float | None = None,
    ) -> Self:
        penalty = 1 if repetition_penalty is None else repetition_penalty
        require(
            1e-6 <= penalty <= 1e6,
            f"repetition_penalty={penalty} must lie between 1e-6 and 1e6. 1 is none, and 1.1 a mild one.",
        )
        top_k, top_p = top_k or 0, 1.0 if top_p is None else top_p
        seed = secrets.randbits(32) if seed is None else seed
        require(0 <= temperature < math.inf, f"temperature={temperature} must be 0 (greedy) or more.")
        require_count("top_k", top_k, least=0)
        require(0 <= top_p <= 1, f"top_p={top_p} must lie between 0 and 1.")
        require_count("seed", seed, least=0)
        require(seed < 2**32, f"seed={seed} must be below 2**32.")
        if top_k == 1 or top_p == 0 or temperature < 1e-30:  # A smaller divisor would be flushed to zero.
            temperature = 0
        top_k, temperature = min(top_k, 2**31 - 1), min(temperature, 1e30)
        divisor = None if penalty == 1 else np.float32(penalty)
        return cls(np.float32(temperature), np.int32(top_k), np.float32(top_p), np.uint32(seed), divisor)

    def without_branches(self) -> "BranchlessSampler":
        if self.temperature == 0:
            return BranchlessSampler(repetition_penalty=self.repetition_penalty)
        top_k, top_p = self.top_k if self.top_k > 0 else None, self.top_p if self.top_p < 1 else None
        return BranchlessSampler(self.temperature, top_k, top_p, self.seed, self.repetition_penalty)

    def choose(self, logits_BV: jax.Array, samples_B: jax.Array, count: jax.Array) -> jax.Array:
        return jax.lax.cond(
            self.temperature == 0,
            lambda: _argmax(logits_BV),
            lambda: _draw(self.weights(logits_BV), self.seed, samples_B, count),
        )

    def weights(self, logits_BV: jax.Array) -> jax.Array:
        """Each token's chance, up to a factor. Top-p applies to what top-k leaves, as in transformers."""
        w_BV = _tempered(logits_BV, self.temperature)
        w_BV = _keep_largest(w_BV, jnp.ones_like(w_BV), self.top_k, self.top_k > 0)
        return _keep_largest(w_BV, w_BV, self.top_p * w_BV.sum(axis=-1, keepdims=True), self.top_p < 1)


class BranchlessSampler(NamedTuple):
    """The same choices for GPUs, where the host would have to read which way each branch goes.

    A setting that is off is None, and its work is left out of the program. So switching one on or off compiles.
    """

    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    seed: Any = None
    repetition_penalty: Any = None

    def choose(self, logits_BV: jax.Array, samples_B: jax.Array, count: jax.Array) -> jax.Array:
        if self.temperature is None:
            return _argmax(logits_BV)
        return _draw(self.weights(logits_BV), self.seed, samples_B, count)

    def weights(self, logits_BV: jax.Array) -> jax.Array:
        w_BV = _tempered(logits_BV, self.temperature)
        if self.top_k is not None:
            w_BV = _keep_largest_by_digits(w_BV, jnp.ones_like(w_BV), self.top_k)
        if self.top_p is not None:
            w_BV = _keep_largest_by_digits(w_BV, w_BV, self.top_p * w_BV.sum(axis=-1, keepdims=True))
        return w_BV


def penalized(logits_BV: jax.Array, seen_BV: jax.Array, penalty: jax.Array) -> jax.Array:
    """A penalty above 1 lowers the logit of each token that the text has, however often, as in transformers."""
    return jnp.where(seen_BV, jnp.where(logits_BV < 0, logits_BV * penalty, logits_BV / penalty), logits_BV)


def _tempered(logits_BV: jax.Array, temperature: jax.Array) -> jax.Array:
    return jnp.exp((logits_BV - logits_BV.max(axis=-1, keepdims=True)) / temperature)


def _draw(w_BV: jax.Array, seed: jax.Array, samples_B: jax.Array, count: jax.Array) -> jax.Array:
    """A draw depends only on the seed, the sample's number and how many tokens it has so far."""

    def draw(w_V: jax.Array, sample: jax.Array) -> jax.Array:
        """First a group of tokens, then one of those: far fewer random numbers than one for each token."""
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sample), count)
        keys, w_GN = jax.random.split(key), jnp.pad(w_V, (0, -len(w_V) % _GROUP)).reshape(-1, _GROUP)
        group = jax.random.categorical(keys[0], jnp.log(w_GN.sum(axis=1)))
        return group * _GROUP + jax.random.categorical(keys[1], jnp.log(w_GN[group]))

    return jax.vmap(draw)(w_BV, samples_B)


def _argmax(x_BV: jax.Array) -> jax.Array:
    """As two plain reductions, which a CPU does ten times faster than `argmax`."""
    V = x_BV.shape[-1]
    return jnp.where(x_BV == x_BV.max(axis=-1, keepdims=True), jnp.arange(V), V - 1).min(axis=-1)


def _keep_largest(w_BV: jax.Array, mass_BV: jax.Array, wanted: jax.Array, enabled: jax.Array) -> jax.Array:
    """Zeroes all but the fewest largest weights, and their ties, whose mass reaches `wanted`.

    The threshold is found a bit at a time, since sorting a vocabulary takes a CPU longer than the model does.
    """
    bits_BV = jax.lax.bitcast_convert_type(w_BV, jnp.int32)

    def refine(step: jax.Array, floor_B1: jax.Array) -> jax.Array:
        trial_B1 = floor_B1 | (1 << (_BITS - 1 - step))
        mass_B1 = jnp.where(bits_BV >= trial_B1, mass_BV, 0).sum(axis=-1, keepdims=True)
        return jnp.where((mass_B1 >= wanted) & (mass_B1 > 0), trial_B1, floor_B1)

    floor_B1 = jax.lax.fori_loop(0, _BITS * enabled, refine, jnp.zeros((len(w_BV), 1), jnp.int32))
    return jnp.where(bits_BV >= floor_B1, w_BV, 0)


def _keep_largest_by_digits(w_BV: jax.Array, mass_BV: jax.Array, wanted: jax.Array) -> jax.Array:
    """The same in a few wide steps, each of which tries every value of the threshold's next digit."""
    bits_BV, floor_B1 = jax.lax.bitcast_convert_type(w_BV, jnp.int32), jnp.zeros((len(w_BV), 1), jnp.int32)
    for shift in reversed(range(0, _BITS, _DIGIT_BITS)):
        trials_BN = floor_B1 | (jnp.arange(2**_DIGIT_BITS) << shift)
        mass_BN = jnp.where(bits_BV[:, None] >= trials_BN[..., None], mass_BV[:, None], 0).sum(axis=-1)
        floor_B1 = jnp.where((mass_BN >= wanted) & (mass_BN > 0), trials_BN, floor_B1).max(axis=-1, keepdims=True)
    return jnp.where(bits_BV >= floor_B1, w_BV, 0)
