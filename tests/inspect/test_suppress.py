"""--suppress, and the advice that --check leaves out by itself."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "examples/bugs"

pytestmark = pytest.mark.skipif("san" in os.environ.get("ANYVERBS_BUILD", "")[-4:], reason="the bugs are not sanitized")


@pytest.fixture
def with_file(anyverbs, build, tmp_path):
    """Runs an example, by default one whose only finding is an error, with these bytes as its suppressions."""

    def run(contents, *options, example="destroyed_handle"):
        (tmp_path / "my list.supp").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        program = ["sh", "-c", 'cd /; exec "$0"', build / "examples/bugs" / example]
        return anyverbs("run", "--check", "--quiet", "--suppress", "my list.supp", *options, *program, cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    "contents",
    [
        "bad-handle:main",
        "bad-handle:^register_memory(ibv_pd*, void*",  # In another of its stacks.
        "bad-handle:examples/*/destroyed_handle.cpp$\n",
        "bad-handle:^destroyed_handle$\n",
        "*:*\n",
        "\ufeff# Ours\r\n\r\nleak:other\r\n \tBAD_Handle : ^MAIN$ \t# why\r\n",
        "# Ours\rbad-handle:main\r",
    ],
)
def test_matching_line_silences_the_finding(with_file, tmp_path, contents):
    result = with_file(contents, "--report", "report")
    assert (result.returncode, result.stderr) == (0, "anyverbs: 1 finding was suppressed.\n")
    assert (tmp_path / "report").read_text() == ""


@pytest.mark.parametrize("contents", ["", "leak:main", "bad-handle:^ain", "bad-handle:^mai$", "*:ma?n\n*:[m]ain"])
def test_other_lines_do_not(with_file, contents):
    result = with_file(contents)
    assert (result.returncode, "suppressed" in result.stderr) == (66, False)


@pytest.mark.parametrize("example", ["buffer_reused", "stale_after_munmap", "leaked_queues"])
def test_line_that_a_finding_prints_can_be_pasted(with_file, tmp_path, example):
    printed = re.findall(r"(?m)^.*this line silences it.*\n", with_file("", "--report", "r", example=example).stderr)
    reported = [json.loads(line)["suppression"] for line in (tmp_path / "r").read_text().splitlines()]
    assert not any("ibv_post_send" in line or "munmap$" in line or "^main$" in line for line in reported)
    for contents in ("".join(printed), "\n".join(reported)):
        result = with_file(contents, example=example)
        assert result.returncode == 0
        assert re.fullmatch(r"anyverbs: \d+ findings? (was|were) suppressed.\n", result.stderr)


def test_files_add_up(with_file, tmp_path):
    (tmp_path / "second").write_text("leak:*")
    assert with_file("bad-handle:main", "--suppress", "second", "--suppress", "/dev/null").returncode == 0


def test_variable_works_without_the_command(anyverbs, build, libraries, tmp_path):
    (tmp_path / "list").write_text("bad-handle:main")
    variables = {"LD_LIBRARY_PATH": str(libraries), "ANYVERBS_CHECK": "1", "ANYVERBS_SUPPRESS": f"{tmp_path}/list"}
    anyverbs.path = build / "examples/bugs/destroyed_handle"
    assert re.fullmatch(r"anyverbs\[\d+\]: 1 finding was suppressed\n", anyverbs(env=variables).stderr)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("# Ours\r\n\r\nleaks:main\r\n", r"line 3 of my list.supp is 'leaks:main': use .* Did you mean 'leak'\?"),
        ("leak:a\nleak main", "line 2 of my list.supp is 'leak main': write KIND:PATTERN"),
        ("leak: # all", "line 1 .* or \\* for any"),
        ("leak:^$", "line 1 .* or \\* for any"),
        ('leak:"main"', "leave out the quotes"),
        ("leak:main".encode("utf-16"), "is UTF-16, or is not text. Save it as UTF-8"),
        ("#" * (2**20 + 1), "over the limit of 1 MiB"),
    ],
    ids=range(7),
)
def test_bad_file_is_refused_before_the_program_starts(with_file, contents, message):
    result = with_file(contents)
    assert result.returncode == 2
    assert re.search(message, result.stderr), result.stderr


def test_what_is_no_file_is_refused(anyverbs, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {".": "is a folder", "pipe": "is a pipe", "absent": "No such file", "": "name a file"}.items():
        result = anyverbs("run", "--check", "--suppress", name, "true", cwd=tmp_path)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_advice_about_a_library_without_its_source_is_only_reported(anyverbs, tmp_path):
    library = tmp_path / "libtheirs.so"
    source = SOURCES / "small_cq.cpp"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-libverbs", "-o", library], check=True)
    subprocess.run(["cc", library, "-o", tmp_path / "mine"], check=True)
    assert anyverbs.output("run", "--report", tmp_path / "report", tmp_path / "mine") == ""
    assert json.loads((tmp_path / "report").read_text())["kind"] == "cq-overrun"
    assert "advice [cq-overrun]" in anyverbs("run", "--check", "--explain", tmp_path / "mine").stderr
