"""The counter on the CPU compiler's programs. `make check-cuda` puts the same ones through the GPU compiler."""

import jax
import jax.numpy as jnp
import pytest

from experiments import paper_programs
from gptjax.research.plan import counts


@pytest.mark.parametrize("name", paper_programs.PROGRAMS)
def test_programs_that_can_be_counted_on_paper(name):
    found, expected = paper_programs.counted_and_expected(name, jax.devices()[:1])
    assert found == expected


def test_a_loop_of_unknown_length_is_not_guessed():
    halve = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    with pytest.raises(counts.UnknownTrips):
        counts.kernels(halve.lower(jnp.ones(())).compile().as_text())
