"""Compiles the product against other headers, and makes no code. Usage: headers.py BUILD_FOLDER INCLUDE_FOLDER...

The folders come before the system's. Sources with the same options share a precompiled header, as they do in the build.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRODUCT = (ROOT / "src", ROOT / "python/native")


def complaints(*command: str) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return f"{result.stdout}{command[-1]} does not compile\n" if result.returncode else ""


def read_groups(build: Path) -> dict[tuple[str, str], set[Path]]:
    """The product's sources, by their command and the header that the build precompiles for them, if any."""
    groups = defaultdict(set)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix == ".cpp" and any(map(source.is_relative_to, PRODUCT)):
            shared = re.search(r" -include (\S*cmake_pch\.hxx)", entry["command"])
            command = re.sub(r" -include \S*cmake_pch\.hxx| -o \S+ -c .*", "", entry["command"])
            groups[command, shared[1] if shared else ""].add(source)
    return groups


def main(build: Path, folders: list[str]) -> int:
    groups = read_groups(build)
    if unknown := {source for part in PRODUCT for source in part.rglob("*.cpp")}.difference(*groups.values()):
        print(f"No target in {build} compiles {', '.join(sorted(map(str, unknown)))}.")
        return 1
    first = [word for folder in folders for word in ("-isystem", folder)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        preparations, checks = [], []
        for number, ((command, shared), sources) in enumerate(groups.items()):
            compiler, *options = shlex.split(command)
            start = [compiler, *first, *options, "-g0"]
            if shared and len(sources) > 2:
                header = Path(scratch, f"{number}.hpp")
                header.write_text(Path(shared).read_text())
                preparations.append([*start, "-x", "c++-header", str(header)])
                start += ["-include", str(header)]
            checks += [[*start, "-fsyntax-only", str(source)] for source in sorted(sources)]
        for commands in preparations, checks:
            if found := "".join(pool.map(lambda command: complaints(*command), commands)):
                print(found, end="")
                return 1
    print(f"{len(checks)} sources compile against {', '.join(folders)}")
    return 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [str(Path(folder).resolve()) for folder in sys.argv[2:]]))
