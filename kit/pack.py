"""Packs the kit. Usage: pack.py BUILD_FOLDER ARCHIVE [RDMA_CORE_PREFIX]

The archive holds an installation, the tests, and every library that they need but NVIDIA's, down to the loader.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_BYTES = 40 << 20
PROGRAMS = [
    "tests/verbs/verbs-tests",
    "tests/api/api-tests",
    "tests/endpoint/endpoint-tests",
    "tests/mlx5/mlx5-tests",
    "tests/efa/efa-tests",
    "tests/triggered/triggered-tests",
    "tests/gpu/gpu-tests",
    "tests/gpu/gpu-api-tests",
    "bench/gpu-writes",
]
PROGRAMS_OF_NVCC = ["tests/triggered/kernels.so", "tests/triggered/halo-exchange-cuda", "bench/triggered-cuda"]
RDMA_LIBRARIES = ["libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"]
# NVIDIA's driver asks for these, and they must be of the same C library as ours.
PARTS_OF_LIBC = ["libdl.so.2", "libpthread.so.0", "librt.so.1"]
LICENSED_PACKAGES = ["libc6", "libstdc++6", "libibverbs1", "libnl-3-200", "libgtest-dev"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needs_of(binary: Path) -> list[Path]:
    """With the loader."""
    return [Path(path) for path in re.findall(r"(?:=> |^\s*)(/.*) \(0x", output_of("ldd", binary), re.MULTILINE)]


def is_binary(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.read_bytes().startswith(b"\x7fELF")


def add_libraries(kit: Path, build: Path, programs: list[Path], rdma_core: Path | None) -> None:
    needs = [need for program in programs for need in needs_of(program) if not need.is_relative_to(build / "lib")]
    libc_folder = next(need.parent for need in needs if need.name == "libc.so.6")
    rdma_folder = rdma_core / "lib" if rdma_core else next(n.parent for n in needs if n.name == RDMA_LIBRARIES[0])
    providers = sorted(rdma_folder.glob("libibverbs/lib*-rdmav*.so"))
    rdma = [rdma_folder / name for name in RDMA_LIBRARIES] + providers
    rdma += [need for library in rdma for need in needs_of(library) if need.name.startswith("libnl")]
    system = kit / "system"
    system.mkdir()
    copies: dict[Path, str] = {}
    # The first of a name wins. A file with two names stays one, or it would be loaded twice.
    for library in [*rdma, *needs, *(libc_folder / name for name in PARTS_OF_LIBC)]:
        if (system / library.name).exists():
            continue
        if (first := copies.setdefault(library.resolve(), library.name)) != library.name:
            (system / library.name).symlink_to(first)
        else:
            shutil.copy(library, system)
    (system / "drivers").write_text(":".join(path.name[3:].partition("-rdmav")[0] for path in providers) + "\n")


def relocate(kit: Path) -> None:
    for binary in filter(is_binary, [*kit.glob("bin/*"), *kit.glob("lib/**/*"), *kit.glob("tests/*")]):
        output_of("strip", binary)
        if loader := re.search(r"interpreter: (.*)]", output_of("readelf", "--program-headers", binary)):
            output_of("patchelf", "--remove-rpath", binary)
            output_of("patchelf", "--set-interpreter", f"system/{Path(loader[1]).name}", binary)


def pack(build: Path, archive: Path, rdma_core: Path | None) -> None:
    programs = [build / name for name in PROGRAMS]
    if all((build / name).exists() for name in PROGRAMS_OF_NVCC):
        programs += [build / name for name in PROGRAMS_OF_NVCC]
    else:
        print("There is no nvcc here, so this kit lacks the tests and benchmarks that have kernels.")
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder) / "anyverbs-kit"
        output_of("cmake", "--install", build, "--prefix", kit)
        for needless in ("include", "lib/cmake", "lib/pkgconfig"):
            shutil.rmtree(kit / needless)
        (kit / "tests").mkdir()
        for program in programs:
            shutil.copy(program, kit / "tests")
        add_libraries(kit, build, programs, rdma_core)
        relocate(kit)
        output_of("strip", "-o", kit / "run", build / "kit/anyverbs-kit")
        for package in LICENSED_PACKAGES:
            shutil.copy(f"/usr/share/doc/{package}/copyright", kit / "share/doc/anyverbs/third-party" / package)
        shutil.copy(Path(__file__).parent.parent / "docs/kit.md", kit / "README.md")
        output_of("tar", "--create", "--gzip", "--owner=0", "--group=0", "--file", archive, "-C", folder, kit.name)
    size = archive.stat().st_size
    if size > MOST_BYTES:
        sys.exit(f"{archive} has {size >> 20} MiB, and may have at most {MOST_BYTES >> 20}")
    print(f"{os.path.relpath(archive)} has {size / (1 << 20):.1f} MiB, and runs on {platform.machine()}.")


if __name__ == "__main__":
    pack(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(sys.argv[3]) if sys.argv[3:] else None)
