"""`check` can fail: each comparison notices a fault put into the form that it tests."""

import pytest

from gptjax.ops import attention
from gptjax.research.check import checks as check


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_ignores_documents_fails(monkeypatch, dtype):
    monkeypatch.setitem(attention.KERNELS, "blocked", lambda q, k, v, mask: attention.plain_attention(q, k, v))
    assert not check._attention(dtype)[0]


def test_a_loss_that_is_slightly_off_fails(monkeypatch):
    right = check.chunked_cross_entropy
    monkeypatch.setattr(check, "chunked_cross_entropy", lambda *a, **k: 1.001 * right(*a, **k))
    assert not check._cross_entropy("float32")[0]


def test_nan_is_a_failure():
    assert not check._error([1.0, float("nan")], [1.0, 1.0]) < 1
