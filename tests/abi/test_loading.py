"""The NIC in a program that loads it with dlopen, and so after it has registered fork handlers of its own."""

import subprocess
import sys

import pytest

FIRST_CALL_IN_HANDLER = """
import ctypes, os, sys
found = []
handlers = [None] * 3
handlers[int(sys.argv[2])] = ctypes.CFUNCTYPE(None)(lambda: found.append(verbs.ibv_get_device_list(None)))
assert getattr(ctypes.CDLL(None), "__register_atfork")(*handlers, None) == 0
verbs = ctypes.PyDLL(sys.argv[1])
verbs.ibv_get_device_list.restype = ctypes.c_void_p
if os.fork() == 0:
    os._exit(0 if all(found) and verbs.ibv_get_device_list(None) else 1)
assert os.wait()[1] == 0 and all(found)
"""


@pytest.mark.parametrize("handler", range(3), ids=["before", "in_parent", "in_child"])
def test_an_older_fork_handler_may_make_the_first_call(build, handler):
    library = build / "lib/anyverbs/libibverbs.so.1"
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_HANDLER, library, str(handler)], timeout=60, check=True)
