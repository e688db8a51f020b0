"""Runs the commands and the code of the manual, by the rules in pages.py.

DOCS_PREFIX names an installation to use in place of a fresh one from the build folder.
"""

import os
import subprocess
from pathlib import Path

import pages
import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")])
WITH_CODE = [str(path.relative_to(ROOT)) for path in MANUAL if pages.read(path.read_text())[1]]


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    if given := os.environ.get("DOCS_PREFIX"):
        return Path(given).resolve()
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", build, "--prefix", folder], stdout=subprocess.DEVNULL, check=True)
    return folder


@pytest.fixture
def follow(prefix, tmp_path):
    with pages.own_network() as network:
        yield lambda text, name="page": pages.Reader(name, prefix, tmp_path, network).follow(text)


@pytest.mark.parametrize("page", WITH_CODE)
def test_the_code_on_a_page_runs(page, follow):
    follow((ROOT / page).read_text(), page)


def test_the_first_pages_have_code_that_runs():
    assert {"README.md", "docs/python-tutorial.md"} <= set(WITH_CODE)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Text\n\n```sh\nfalse\ntrue\n```\n", "page:3: ended with status 1"),
        ("- Item\n\n    ```sh\n    exit 3\n    ```\n", "page:3: ended with status 3"),
        ("<!-- not run: why -->\n```sh\nexit 1\n```\n```sh\nexit 2\n```\n", "page:5: ended with status 2"),
        ("<!-- env: N=4 -->\n\n<!-- file: a -->\n```sh\nexit $N\n```\n```sh\nsh a\n```\n", "page:7: .* status 4"),
        ("```python\nx = 1\n```\n\n```python\nx / 0\n```\n", "(?s)line 6.*ZeroDivisionError"),
        ("```python\nprint(1)  # 2\n```\n", r"states \['2'\], but prints \['1'\]"),
        ("```python\ndef test_it(anyverbs_fabric):\n    assert not anyverbs_fabric\n```\n", "1 failed"),
        ("```cpp\nint main() { return 5; }\n```\n", "page:1: ended with status 5"),
    ],
    ids=["sh", "indented", "not run", "env and file", "python", "output", "pytest", "cpp"],
)
def test_a_wrong_page_fails(text, complaint, follow):
    with pytest.raises(pytest.fail.Exception, match=complaint):
        follow(text)


def test_nothing_outlives_a_page(follow, tmp_path):
    follow("```sh\nsetsid flock lock sh -c 'touch held; sleep 600' &\nuntil [ -e held ]; do sleep 0.01; done\n```\n")
    assert subprocess.run(["flock", "--timeout", "10", tmp_path / "home/lock", "true"]).returncode == 0
