"""Runs clang-tidy on many sources at a time. Usage: tidy.py BUILD_FOLDER SOURCE...

Nearly all of clang-tidy's time goes into the system headers, again for every source. So sources with the same options
are joined into one text, which keeps them in the main file, where some checks alone look. A joined text can only pass:
whatever draws a message, be it a finding or two sources' use of one private name, is split until it passes or stands
alone, and only a source that stands alone is reported.
"""

import bisect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BATCH_SOURCES = 24
TIDY = ["clang-tidy", "--quiet", f"--config-file={Path(__file__).resolve().parent.parent / '.clang-tidy'}"]
# clang-tidy insists on one check. This one matches nothing in C++.
PARSE_ONLY = "--checks=-*,objc-super-self"


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def text_to_join(source: Path) -> str:
    """The source, with the headers beside it named so that they are found from anywhere."""

    def locate(include: re.Match[str]) -> str:
        header = source.parent / include[1]
        return f'#include "{header}"' if header.exists() else include[0]

    return re.sub(r'^#include "([^"]+)"', locate, source.read_text(), flags=re.MULTILINE) + "\n"


def may_have_unused_using(source: Path) -> bool:
    """In a joined text, a use in another source would excuse it."""
    code = re.sub(r'//.*|"[^"\n]*"', "", source.read_text())
    names = re.findall(r"\busing [\w:]*::(\w+);", code)
    return any(not re.search(rf"(?<![\w:.>]){name}\b", code) for name in names)


@dataclass(frozen=True)
class Linter:
    """For sources that are compiled alike."""

    folder: str
    options: tuple[str, ...]

    def tidy(self, source: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
        return run(*TIDY, *arguments, str(source), "--", f"-working-directory={self.folder}", *self.options)

    def suspects(self, sources: list[Path], *arguments: str) -> list[Path]:
        """Nothing if the sources pass together, and otherwise some of them, but not all."""
        text, first_lines = "", []
        for source in sources:
            first_lines.append(text.count("\n") + 1)
            text += text_to_join(source)
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
            joined.write(text)
            joined.flush()
            result = self.tidy(Path(joined.name), "--extra-arg=-ferror-limit=0", *arguments)
        if result.returncode == 0:
            return []
        lines = re.findall(rf"^{re.escape(joined.name)}:(\d+):\d+: error", result.stdout, re.MULTILINE)
        named = sorted({sources[bisect.bisect(first_lines, int(line)) - 1] for line in lines})
        return named if 0 < len(named) < len(sources) else sources[: len(sources) // 2]

    def findings(self, sources: list[Path], *, parses: bool = False) -> str:
        if len(sources) == 1:
            result = self.tidy(sources[0])
            return f"{result.stdout}clang-tidy failed on {sources[0]}\n" if result.returncode else ""
        # Parsing finds clashing names in a third of the time.
        suspects = [] if parses else self.suspects(sources, PARSE_ONLY)
        suspects = suspects or self.suspects(sources)
        if not suspects:
            return ""
        others = [source for source in sources if source not in suspects]
        return self.findings(others, parses=True) + self.findings(suspects)


def read_linters(build: Path) -> dict[Path, Linter]:
    linters = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        # The precompiled header would hide a missing include.
        command = re.sub(r" -include \S*cmake_pch\.hxx| -o \S+ -c .*", "", entry["command"])
        linters[Path(entry["file"]).resolve()] = Linter(entry["directory"], tuple(shlex.split(command)[1:]))
    return linters


def main(build: Path, sources: list[Path]) -> int:
    linters = read_linters(build)
    if unknown := [str(source) for source in sources if source not in linters]:
        print(f"No target in {build} compiles {', '.join(unknown)}. Add one, even if it is EXCLUDE_FROM_ALL.")
        return 1
    groups: dict[tuple[Linter, Path | None], list[Path]] = defaultdict(list)
    for source in sorted(sources):
        groups[linters[source], source if may_have_unused_using(source) else None].append(source)
    batches = [
        (linter, group[start : start + BATCH_SOURCES])
        for (linter, _), group in groups.items()
        for start in range(0, len(group), BATCH_SOURCES)
    ]
    batches.sort(key=lambda batch: -len(batch[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = "".join(pool.map(lambda batch: batch[0].findings(batch[1]), batches))
    print(findings, end="")
    return 1 if findings else 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
