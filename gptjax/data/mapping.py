"""Maps files into memory without keeping them open."""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

_LIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def map_file(descriptor: int, size: int) -> memoryview:
    """The file's first `size` bytes, for reading at random. They are unmapped when the last view of them goes.

    Before Python 3.13 each `mmap.mmap` holds a file descriptor, of which macOS allows 256 and Linux often 1,024.
    """
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if hasattr(mmap, "MADV_RANDOM"):  # Reading ahead of a shuffled window is wasted.
        libc.madvise(address, size, mmap.MADV_RANDOM)
    memory = _LIVE[address] = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False  # A thread may still be reading at exit.
    return memoryview(memory).toreadonly()


def live_maps() -> int:
    return len(_LIVE)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes, libc.munmap.argtypes = [*span, ctypes.c_int], span
    return libc
