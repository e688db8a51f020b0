"""The native module can be loaded only once in a process. A later import gets the modules of the first."""

import importlib.util
import sys

_KEY = "_anyverbs_modules"


def remember() -> None:
    setattr(sys, _KEY, {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "anyverbs"})


if first := getattr(sys, _KEY, None):
    if first[__name__].__file__ != __file__:
        raise ImportError(
            f"this process has loaded anyverbs from {first['anyverbs'].__file__}, and cannot load another copy. "
            "Start Python again"
        )
    sys.modules.update(first)
elif importlib.util.find_spec("anyverbs._native") is None:
    raise ImportError(f"{__file__} is among the sources of anyverbs, which are not built. Install them with pip")
