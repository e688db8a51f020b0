"""The machines that a release is for, and how to compile for each."""

from dataclasses import dataclass
from pathlib import Path

from release import supplies

GLIBC = "2.28"

# Headers and static libraries. Those of libc come from the older sysroot, and the kernel's from here.
_LIBRARIES = (
    *("libibverbs-dev", "librdmacm-dev", "libfabric-dev", "linux-libc-dev"),
    *("libfmt-dev", "libfmt9", "libcli11-dev", "libdeflate-dev"),
    *("libgcc-12-dev", "gcc-12-base"),  # For libbacktrace.
)


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    compiler: str  # Packages of conda-forge.
    drivers: tuple[str, str] = ("gcc", "g++")
    link_option: str = "-Wl,--strip-debug"

    @property
    def debian_name(self) -> str:
        return {"x86_64": "amd64", "aarch64": "arm64"}[self.machine]

    @property
    def is_foreign(self) -> bool:
        return self.machine != "x86_64"

    @property
    def wheel_platform(self) -> str:
        return f"manylinux_{GLIBC.replace('.', '_')}_{self.machine}"

    @property
    def triple(self) -> str:
        return f"{self.machine}-conda-linux-gnu"

    def _prefix(self) -> Path:
        sysroot = f"sysroot_linux-{'aarch64' if self.is_foreign else '64'}={GLIBC}"
        prefix = supplies.conda(f"compiler-{self.name}", *self.compiler.split(), sysroot)
        # conda's GCC would have each binary look for libraries in its own folder, on every machine.
        for specs in prefix.glob("lib/gcc/*/*/specs"):
            if (search := f"%{{!static:-rpath {prefix}/lib}}") in (text := specs.read_text()):
                specs.unlink()  # It may be a hard link into conda's cache.
                specs.write_text(text.replace(search, ""))
        return prefix

    def sysroot(self) -> Path:
        return self._prefix() / self.triple / "sysroot"

    def toolchain_file(self) -> Path:
        compiler = self._prefix()
        libraries = supplies.debian(f"libraries-{self.machine}", self.debian_name, *_LIBRARIES) / "usr"
        multiarch = f"{self.machine}-linux-gnu"
        of_gcc = libraries / "lib/gcc" / multiarch / "12"
        settings: dict[str, object] = {
            "CMAKE_CXX_COMPILER": compiler / f"bin/{self.triple}-{self.drivers[1]}",
            "CMAKE_ASM_COMPILER": compiler / f"bin/{self.triple}-{self.drivers[0]}",
            "CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES": f"{libraries}/include;{libraries}/include/{multiarch}",
            "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",  # As the benchmarks are built.
            **{f"CMAKE_{kind}_LINKER_FLAGS_RELEASE": self.link_option for kind in ("EXE", "SHARED", "MODULE")},
            "CMAKE_LIBRARY_ARCHITECTURE": multiarch,
            "CMAKE_PREFIX_PATH": libraries,
            "BACKTRACE_LIBRARY": of_gcc / "libbacktrace.a",
            "BACKTRACE_HEADER": of_gcc / "include/backtrace.h",
            "CPACK_DEBIAN_PACKAGE_ARCHITECTURE": self.debian_name,
            "CPACK_DEBIAN_PACKAGE_DEPENDS": f"libc6 (>= {GLIBC}), libgcc-s1 (>= 8)",
            # Only the C++ API needs it.
            "CPACK_DEBIAN_PACKAGE_RECOMMENDS": f"libstdc++6 (>= {14 if self.is_foreign else 12})",
        }
        if self.is_foreign:
            search = f"LD_LIBRARY_PATH={next(compiler.glob('lib/gcc/*/*/libgcc_s.so.1')).parent}"
            settings |= {
                "CMAKE_SYSTEM_NAME": "Linux",
                "CMAKE_SYSTEM_PROCESSOR": self.machine,
                "CMAKE_CROSSCOMPILING_EMULATOR": f"{supplies.qemu()};-L;{self.sysroot()};-E;{search}",
            }
        file = supplies.WORK / f"{self.name}.cmake"
        text = "".join(f"set({name} [[{value}]])\n" for name, value in settings.items())
        if not file.exists() or file.read_text() != text:
            file.write_text(text)
        return file


# The oldest GCC to be had for each, since the C++ API needs a libstdc++ that is about as new.
X86_64 = Target("x86_64", "x86_64", "gxx_impl_linux-64=12")
AARCH64 = Target("aarch64", "aarch64", "gxx_impl_linux-aarch64=14")
# These are built and tested, and not released.
OTHER_COMPILERS = (
    Target("newest-gcc", "x86_64", "gxx_impl_linux-64=16"),
    Target("clang", "x86_64", "clangxx_impl_linux-64=22 lld=22", ("clang", "clang++"), "-fuse-ld=lld"),
)
