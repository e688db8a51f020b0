"""Build what users install into dist/, and test each piece outside the checkout."""

import argparse
import platform
import shutil
import subprocess
import sys

from release import artefacts
from release.supplies import ROOT, ReleaseError
from release.targets import AARCH64, OTHER_COMPILERS, X86_64, Target

_PARTS = {
    "wheels": "only the sdist and the x86_64 wheels",
    "x86_64": "those, the Debian package and the archive",
    "aarch64": "the same for aarch64, cross-compiled",
    "compilers": "build with clang and with the newest GCC",
    "test": "test what dist/ holds",
}


def _build(target: Target, *, packages: bool) -> None:
    for version in artefacts.WHEEL_PYTHONS:
        artefacts.make_wheel(target, version)
    if packages:
        artefacts.make_packages(target)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev release",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:11}{text}" for name, text in _PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", type=str.lower, help="by default, all of them")
    parts = parser.parse_args().parts or list(_PARTS)
    if unknown := [part for part in parts if part not in _PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(_PARTS)}")
    if platform.machine() != "x86_64":
        parser.error(f"a release is built on x86_64, and this machine is {platform.machine()}. Use `pip install .`")
    if is_whole := set(parts) == set(_PARTS):
        shutil.rmtree(artefacts.DIST, ignore_errors=True)
    try:
        if parts != ["test"]:
            artefacts.make_sdist()
        if "wheels" in parts or "x86_64" in parts:
            _build(X86_64, packages="x86_64" in parts)
        if "aarch64" in parts:
            _build(AARCH64, packages=True)
        for target in OTHER_COMPILERS if "compilers" in parts else ():
            artefacts.compile_with_cmake(target)
    except ReleaseError as error:
        print(f"release: {error}", file=sys.stderr)
        return 1
    if "test" not in parts:
        return 0
    tests = [sys.executable, "-m", "pytest", "-q", "-ra", str(ROOT / "tests/release")]
    return subprocess.run([*tests, "--whole"] if is_whole else tests, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
