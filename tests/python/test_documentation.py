import inspect
import re
import subprocess
import sys

import pytest
from harness import ROOT

import anyverbs

MODULES = [anyverbs, anyverbs.cm, anyverbs.mlx5, anyverbs.efa]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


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


def test_everything_public_has_a_docstring_and_is_in_the_reference():
    reference = set(re.findall(r"\w+", (ROOT / "docs/python.md").read_text()))
    found = list(PUBLIC.items())
    for kind in filter(inspect.isclass, PUBLIC.values()):
        found += own_members(kind)
    assert [name for name, member in found if not member.__doc__] == []
    assert sorted({name for name, _ in found if name.removesuffix("_async") not in reference}) == []


@pytest.mark.parametrize("page", ["docs/python-tutorial.md", "docs/ethernet.md", "README.md"])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    if "ethernet" in page:
        monkeypatch.setenv("ANYVERBS_LINK", "ethernet")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    code = "\n".join(blocks)
    (tmp_path / "page.py").write_text(code)
    result = subprocess.run([sys.executable, tmp_path / "page.py"], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", code) != []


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
