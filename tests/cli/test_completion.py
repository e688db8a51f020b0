"""Presses Tab in real shells, on a terminal."""

import os
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

BASH_COMPLETION = Path("/usr/share/bash-completion/bash_completion")
# Ctrl-T prints the line as it stands, and empties it.
BASH = r"""
show() { printf '<<%s>>\n' "$READLINE_LINE"; READLINE_LINE=; }
bind -x '"\C-t": show'
"""
ZSH = r"""
bindkey -e
show() { print -r -- "<<$BUFFER>>"; BUFFER=; }
zle -N show
bindkey '^T' show
autoload -Uz compinit
"""
SHELLS = {
    "bash": BASH + 'eval "$(anyverbs completion bash)"',
    "bash-completion": BASH + f"source {BASH_COMPLETION}; complete -W 'nested' other-program",
    "zsh": ZSH + 'compinit -u -D; eval "$(anyverbs completion zsh)"; compdef "compadd nested" other-program',
    "zsh-fpath": ZSH + 'fpath=($HOME/functions $fpath); compinit -u -D; compdef "compadd nested" other-program',
}


class Shell:
    def __init__(self, name, terminal):
        self.name = name
        self.terminal = terminal

    def read_until(self, pattern):
        seen = b""
        while not (found := re.search(pattern, seen)):
            assert select.select([self.terminal], [], [], 60)[0], seen
            seen += os.read(self.terminal, 4096)
        return found

    def complete(self, line):
        os.write(self.terminal, line.encode() + b"\t\x14")
        return self.read_until(rb"<<(.*)>>[\s\S]*ready> " if "bash" in self.name else rb"<<(.*)>>")[1].decode()


@pytest.fixture(scope="module", params=SHELLS)
def shell(request, build, tmp_path_factory):
    name = request.param
    program = shutil.which(name.split("-")[0])
    if program is None or (name == "bash-completion" and not BASH_COMPLETION.exists()):
        pytest.skip(f"{name.removesuffix('-fpath')} is not installed")
    home = tmp_path_factory.mktemp(name)
    for folder, script in (("functions", "_anyverbs"), ("completions", "anyverbs")):
        (home / folder).mkdir()
        shutil.copy(build / "share/completion" / script, home / folder)
    for file in ("traffic.pcap", "two words.json", "other-program"):
        (home / file).touch(0o755)
    (home / ".zshrc").write_text(SHELLS[name] + "\nPS1='ready> '\n")
    variables = {"HOME": home, "BASH_COMPLETION_USER_DIR": home, "TERM": "xterm", "LC_ALL": "C", "INPUTRC": os.devnull}
    variables["PATH"] = f"{build}/bin:{home}:{os.defpath}"
    options = ["--rcfile", home / ".zshrc"] if "bash" in name else ["--no-globalrcs"]
    controller, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(["setsid", "--ctty", program, *options, "-i"], env=variables, cwd=home, **streams) as process:
        try:
            session = Shell(name, controller)
            session.read_until(rb"ready> ")
            yield session
        finally:
            process.kill()
            os.close(terminal)
            os.close(controller)


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("doc", "tor"),
        ("--vers", "ion"),
        ("write-m", ""),
        ("run --reo", "rder"),
        ("top --reo", ""),
        ("run --link e", "thernet"),
        ("run --link=i", "nfiniband"),
        ("run --check --nic efa --nic m", "lx5"),
        ("devices --nic mlx5,e", "fa"),
        ("run --chaos=late-work,no", "-grace"),
        ("run --explain=f", "ailures"),
        ("run --ignore cq", "-overrun"),
        ("run --net efa,l", "o"),
        ("run --pcap traf", "fic.pcap"),
        ("run --report=two", r"\ words.json"),
        ("run --fabric traf", ""),
        ("run --fault drop,nth=2 --allow fe80::/64 --reo", "rder"),
        ("run --fault 'drop share=1%' --reo", "rder"),
        ("run -- other-p", "rogram"),
        ("run other-p", "rogram"),
        ("run --link=ib --chaos other-p", "rogram"),
        ("run --nic efa -- cat traf", "fic.pcap"),
        ("run other-program --reo", ""),
        ("ssh --nic e", "fa"),
        ("ssh host1 other-p", "rogram"),
        ("fault --fabric job lif", "t"),
        ("bench send w", "rite"),
        ("bench --shar", "eable"),
        ("completion z", "sh"),
    ],
)
def test_tab(shell, typed, added):
    assert shell.complete(f"anyverbs {typed}").rstrip(" ,") == f"anyverbs {typed}{added}"


@pytest.mark.parametrize("start", ["run", "run --link=ib --"])
def test_command_has_its_own_completion(shell, start):
    if shell.name == "bash":
        pytest.skip("that needs bash-completion")
    assert shell.complete(f"anyverbs {start} other-program ne") == f"anyverbs {start} other-program nested "


def test_values_that_are_offered_are_accepted(anyverbs):
    offers = set(re.findall(r"\[(--[\w-]+)\]='(?:word|list) (.*)'", anyverbs.output("completion", "bash")))
    assert {"--nic", "--link", "--direct-copy", "--explain", "--ignore", "--chaos"} == {name for name, _ in offers}
    for name, words in offers:
        for word in words.split():
            assert anyverbs("run", f"{name}={word}", "true").returncode == 0
        # The refusal lists what the parser takes, with other spellings in brackets.
        refusal = re.search(r": use (.*?)(?: for each device)?\.\n", anyverbs("run", f"{name}=?", "true").stderr)[1]
        assert set(re.split(", | or ", re.sub(r" \(.*?\)", "", refusal))) == set(words.split())
