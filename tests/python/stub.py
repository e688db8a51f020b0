"""Prints the stub of the native module. To renew it: python tests/python/stub.py > python/anyverbs/_native.pyi"""

import importlib
import re

BUFFER = "    def __buffer__(self, flags: int, /) -> memoryview: ...\n\n"


def make_stub() -> str:
    module = importlib.import_module("anyverbs._native")
    generator = importlib.import_module("nanobind.stubgen").StubGen(module)
    generator.put(module)
    # Python 3.11 does not show the slot of the buffer protocol, which all that can be cut into a Slice have.
    text = str(generator.get()).replace(
        "-> Slice: ...\n\n    def __len__", "-> Slice: ...\n\n" + BUFFER + "    def __len__"
    )
    # A method called slice hides the built-in type, and the generator leaves containers without their parameters.
    text = "import builtins\n" + re.sub(r": slice\b", ": builtins.slice", text)
    text = text.replace(": tuple)", ": tuple[Any, ...])").replace(": dict)", ": dict[str, Any])")
    # A method takes None for a parameter that needs a value only so that it can refuse it by name.
    return re.sub(
        r"^    def .*(?=\) ->)",
        lambda method: re.sub(r" \| None(?=,|$| = [^N])", "", method[0]),
        text,
        flags=re.MULTILINE,
    )


if __name__ == "__main__":
    print(make_stub(), end="")
