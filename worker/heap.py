"""Returns freed memory to the system, which glibc would otherwise keep."""

import ctypes
import platform


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
