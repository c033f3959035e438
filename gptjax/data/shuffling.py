"""Random orders that are never stored, and that no library's version can change."""

import hashlib

import numpy as np

_FEISTEL_ROUNDS = 6


def random_keys(*values: int) -> np.ndarray:
    """Eight random numbers for these values."""
    return np.frombuffer(hashlib.sha512(repr(tuple(map(int, values))).encode()).digest(), "<u8")


def permute(indices: np.ndarray, size: int | np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where a random permutation of range(size) sends `indices`. Each index may have a size and keys of its own.

    A Feistel network shuffles the next power of four, and is applied again to what lands beyond `size`.
    """
    half = np.maximum(2, (np.frexp(size - 1)[1] + 1) // 2).astype(np.uint64)  # The exponent is the length in bits.
    result, todo, each = indices.astype(np.uint64), np.arange(len(indices)), np.ndim(size) > 0
    while len(todo):
        own = todo if each else ...
        bits = half[own]
        left, right, drop = result[todo] >> bits, result[todo] & ((1 << bits) - 1), 64 - bits
        for key in keys[:_FEISTEL_ROUNDS, own]:
            mixed = (right ^ key) * 0xBF58476D1CE4E5B9  # The multipliers are SplitMix64's.
            mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
            left, right = right, left ^ (mixed >> drop)
        result[todo] = (left << bits) | right
        todo = todo[(result >= size)[todo]]
    return result.astype(np.int64)
