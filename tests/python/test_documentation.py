import inspect
import re
import subprocess
import sys

from harness import ROOT

import anyverbs

MODULES = [anyverbs, anyverbs.cm, anyverbs.mlx5, anyverbs.efa, anyverbs.ethernet, anyverbs.triggered]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def test_the_stub_is_that_of_the_module():
    """stub.py says how to renew it."""
    fresh = subprocess.run(
        [sys.executable, ROOT / "tests/python/stub.py"], check=True, stdout=subprocess.PIPE, text=True
    )
    assert fresh.stdout == (ROOT / "python/anyverbs/_native.pyi").read_text()


def own_members(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("anyverbs"):
            for name, member in vars(base).items():
                if not name.startswith("_") and (callable(member) or isinstance(member, property | classmethod)):
                    yield name, getattr(kind, name)


def test_everything_public_has_a_docstring():
    """docs/site/python_reference.py checks that it is in the reference too."""
    found = list(PUBLIC.items())
    for kind in filter(inspect.isclass, PUBLIC.values()):
        found += own_members(kind)
    assert [name for name, member in found if not member.__doc__] == []


def test_every_keyword_is_typed_by_name():
    """So that a type checker catches a misspelt one."""
    functions = [member for member in PUBLIC.values() if inspect.isfunction(member)]
    for kind in filter(inspect.isclass, PUBLIC.values()):
        functions += [member for member in vars(kind).values() if inspect.isfunction(member)]
    open_ended = [
        (function.__qualname__, parameter.annotation)
        for function in functions
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD and function.__module__.startswith("anyverbs")
    ]
    assert open_ended
    assert [name for name, annotation in open_ended if not re.match(r"\*|(typing\.)?Unpack", str(annotation))] == []
