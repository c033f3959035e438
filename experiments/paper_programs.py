"""Small programs whose FLOPs and bytes can be worked out on paper. They test the counter on any compiler."""

import jax
import jax.numpy as jnp

from gptjax.research.plan import counts

N = 512
MATRIX, PRODUCT = 4 * N * N, 2 * N**3  # The bytes of a float32 matrix, and the FLOPs of the product of two.


def loop(body, trips):
    return lambda x, *rest: jax.lax.fori_loop(0, trips, lambda _, x: body(x, *rest), x, unroll=1)


def update(stack, x, index):
    return jax.lax.dynamic_update_index_in_dim(stack, x, index, 0)


def total(x):
    return jax.shard_map(lambda x: jax.lax.psum(x, "all"), in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(x)


# Each with its arguments' shapes, where () is an index; then its product FLOPs, other bytes, and bytes exchanged.
PROGRAMS = {
    "a product": (jnp.matmul, [(2 * N, N), (N, 3 * N)], (6 * PRODUCT, 0, 0)),
    "fused steps": (lambda x, y: jnp.tanh(x) * y + x, [(N, N)] * 2, (0, 3 * MATRIX, 0)),
    "a loop": (loop(lambda x, y: jnp.tanh(x) + y, 7), [(N, N)] * 2, (0, 7 * 3 * MATRIX, 0)),
    "a loop in a loop": (loop(loop(jnp.tanh, 5), 3), [(N, N)], (0, 15 * 2 * MATRIX, 0)),
    "products in a loop": (loop(lambda x, w: jnp.tanh(x @ w), 4), [(N, N)] * 2, (4 * PRODUCT, None, 0)),
    "a slice": (lambda stack, index: jnp.tanh(stack[index]), [(10, N, N), ()], (0, 2 * MATRIX, 0)),
    "an update in place": (update, [(10, N, N), (N, N), ()], (0, 2 * MATRIX, 0)),
    "exchanges in a loop": (loop(lambda x: jnp.tanh(total(x)), 3), [(N, N)], (0, None, 3 * MATRIX)),
}


def counted_and_expected(name, devices):
    """Bytes are rounded to whole matrices, which leaves out a loop's counter. None expects nothing."""
    function, shapes, expected = PROGRAMS[name]
    mesh = jax.sharding.Mesh(devices, ("all",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    arguments = [jax.ShapeDtypeStruct(s, jnp.float32 if s else jnp.int32, sharding=everywhere) for s in shapes]
    in_place = function is update or "loop" in name
    with jax.set_mesh(mesh):
        text = jax.jit(function, donate_argnums=[0] * in_place).lower(*arguments).compile().as_text()
    found = counts.totals(counts.kernels(text))
    other = None if expected[1] is None else round(found["bytes_outside_products"] / MATRIX, 2) * MATRIX
    return (found["product_flops"], other, found["bytes_exchanged"]), expected
