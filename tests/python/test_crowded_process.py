import platform
import subprocess
import sys

import pytest
from harness import PATIENCE

from anyverbs.__main__ import PROGRAM

PROGRAM_TEXT = """
import ctypes, mmap
from ctypes import c_int, c_long
libc, verbs = ctypes.CDLL("libc.so.6"), ctypes.CDLL("libibverbs.so.1")
libc.mmap.restype, libc.mmap.argtypes = c_long, [c_long, c_long, c_int, c_int, c_int, c_long]
middle = ctypes.cast(libc.getpid, ctypes.c_void_p).value & -mmap.PAGESIZE
FIXED_NOREPLACE = 0x100000
for page in range(middle - (120 << 20), middle + (120 << 20), mmap.PAGESIZE):
    libc.mmap(page, mmap.PAGESIZE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | FIXED_NOREPLACE, -1, 0)
assert verbs.ibv_get_device_list(None)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="a jump reaches only 128 MiB")
def test_libc_is_hooked_where_all_the_pages_near_it_are_taken():
    words = [PROGRAM, "run", sys.executable, "-c", PROGRAM_TEXT]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (result.returncode, result.stderr) == (0, "")
