"""The manual pages, and where they and the completion scripts are installed."""

import os
import re
import shutil
import subprocess

import pytest

SUBCOMMANDS = ["run", "ssh", "fault", "top", "devices", "doctor", "bench", "completion"]
PAGES = sorted(["anyverbs.1", *(f"anyverbs-{name}.1" for name in SUBCOMMANDS)])


def mandoc(*words):
    program = shutil.which("mandoc") or pytest.skip("mandoc is not installed")
    result = subprocess.run([program, *words], capture_output=True, text=True, check=False)
    return re.sub(".\b", "", result.stdout + result.stderr)


def test_pages_and_scripts_are_installed(anyverbs, build, tmp_path):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path], check=True, capture_output=True)
    share = tmp_path / "share"
    assert sorted(page.name for page in (share / "man/man1").iterdir()) == PAGES
    assert (share / "bash-completion/completions/anyverbs").read_text() == anyverbs.output("completion", "bash")
    assert (share / "zsh/site-functions/_anyverbs").read_text() == anyverbs.output("completion", "zsh")


def test_zsh_script_goes_where_the_systems_zsh_looks(build, tmp_path):
    install = ["cmake", "--install", build, "--prefix", "/usr"]
    subprocess.run(install, env=os.environ | {"DESTDIR": str(tmp_path)}, check=True, capture_output=True)
    expected = "vendor-completions" if os.path.exists("/etc/debian_version") else "site-functions"
    assert [script.parent.name for script in tmp_path.glob("usr/share/zsh/*/_anyverbs")] == [expected]


def test_pages_are_well_formed(build):
    assert mandoc("-Tlint", "-Wwarning", *(build / "share/man/man1" / page for page in PAGES)) == ""


@pytest.mark.parametrize("subcommand", [[], *([name] for name in SUBCOMMANDS)], ids="".join)
def test_page_has_all_that_help_says(anyverbs, build, subcommand):
    page = build / "share/man/man1" / ("-".join(["anyverbs", *subcommand]) + ".1")
    shown = set(re.findall(r"[\w-]+", mandoc("-Tascii", "-Owidth=500", page)))
    headings = {"Usage", "Options", "Positionals", "Subcommands", "Example", "Examples", "Variable", "TEXT", "REQUIRED"}
    assert set(re.findall(r"[\w-]+", anyverbs.output(*subcommand, "--help"))) - headings - shown == set()


def test_date_can_be_fixed(anyverbs, tmp_path):
    anyverbs.output("write-manual", tmp_path, env={"SOURCE_DATE_EPOCH": "86400"})
    assert (tmp_path / "anyverbs-run.1").read_text().startswith(".TH ANYVERBS-RUN 1 1970-01-02 ")


def test_missing_folder_is_named(anyverbs, tmp_path):
    result = anyverbs("write-manual", tmp_path / "absent")
    assert result.returncode == 1
    assert f"cannot write {tmp_path}/absent/anyverbs.1" in result.stderr
