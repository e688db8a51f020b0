"""Our libraries against real rdma-core: the same symbols at the same versions, found by every way of loading."""

import errno
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

NAMES = ["ibverbs", "rdmacm", "mlx5", "efa"]
TABLES = Path(__file__).parents[2] / "src/abi/shims"
PRIVATE_EXPORTS = ("ibv_query_gid_type", "ibv_wr_opcode_str")


def exports(library):
    """Each is name@@node, name@node for a non-default version, or a bare name for a node or an unversioned symbol."""
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def public(symbols):
    return {symbol for symbol in symbols if "PRIVATE" not in symbol}


def conda_libraries():
    if not os.environ.get("ANYVERBS_CONDA_ENV"):
        pytest.skip("ANYVERBS_CONDA_ENV names no environment with rdma-core 65")
    return Path(os.environ["ANYVERBS_CONDA_ENV"], "lib")


def system_libraries():
    folders = [Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or ""), Path("/usr/lib64")]
    return next(folder for folder in folders if (folder / "libibverbs.so.1").exists())


@pytest.mark.parametrize("name", NAMES)
def test_every_public_export_of_the_system_is_ours(libraries, name):
    theirs = public(exports(system_libraries() / f"lib{name}.so.1"))
    assert len(theirs) > 5
    assert theirs - exports(libraries / f"lib{name}.so.1") == set()


@pytest.mark.parametrize("name", NAMES)
def test_public_exports_equal_those_of_version_65(libraries, name):
    assert public(exports(libraries / f"lib{name}.so.1")) == public(exports(conda_libraries() / f"lib{name}.so.1"))


def test_private_exports_are_under_every_private_node(libraries):
    ours = exports(libraries / "libibverbs.so.1")
    private = {symbol.replace("@@", "@") for symbol in ours - public(ours) if "@" in symbol}
    assert private == {f"{name}@IBVERBS_PRIVATE_{node}" for name in PRIVATE_EXPORTS for node in (34, 57, 59, 64, 65)}


def test_core_exports_only_what_our_other_libraries_need(libraries):
    entries = ("locate_view", "last_cause", "work_cause", "offer_all_profiles", "join_fabric")
    entries += ("add_fault", "remove_fault", "count_fault", "hold_topology", "hand_over_topology")
    expected = {f"anyverbs_entries_{name}" for name in NAMES} | {f"anyverbs_{name}" for name in entries}
    assert exports(libraries / "libanyverbs-nic.so") == expected


def test_program_gets_no_shared_cpp_runtime(anyverbs):
    assert "libstdc++" not in anyverbs.output("run", "cat", "/proc/self/maps")


@pytest.mark.parametrize("suffix", [".so", ".so.1"])
@pytest.mark.parametrize("name", NAMES)
def test_dlopen_and_dlvsym_find_ours(anyverbs, libraries, name, suffix):
    symbols = [re.split("@+", symbol) for symbol in exports(libraries / f"lib{name}.so.1") if "@" in symbol]
    script = """
        from ctypes import CDLL, c_char_p, c_void_p
        libc, library = CDLL(None), CDLL(given["file"])
        libc.dlvsym.restype = c_void_p
        result = []
        for name, node in given["symbols"]:
            address = libc.dlvsym(c_void_p(library._handle), name.encode(), node.encode())
            info = (c_char_p * 4)()
            result.append(info[0].decode() if libc.dladdr(c_void_p(address), info) else name)
    """
    homes = anyverbs.python(script, given={"file": f"lib{name}{suffix}", "symbols": symbols})
    assert set(homes) == {str(libraries / f"lib{name}.so.1")}


def unsupported_rows(name):
    for line in (TABLES / f"{name}.symbols").read_text().splitlines():
        if line[0].isupper():
            node = line
        elif line[0] == " ":
            kind, *symbols = line.split()
            yield from ((symbol.rstrip("@"), node, kind) for symbol in symbols if kind != "core")


CALL_EACH = """
    from ctypes import CDLL, CFUNCTYPE, c_long, c_void_p, get_errno, set_errno
    libc = CDLL(None)
    libc.dlvsym.restype = c_void_p
    result = []
    for name, node, *_ in given:
        function = CFUNCTYPE(c_long, use_errno=True)(libc.dlvsym(None, name.encode(), node.encode()))
        set_errno(0)
        result.append([function(), get_errno()])
"""


@pytest.mark.parametrize("name", [name for name in NAMES if name != "efa"])  # That library has none.
def test_unsupported_symbols_fail_as_their_rows_say(anyverbs, name):
    returns = {"zero": 0, "errno": errno.EOPNOTSUPP, "minus_errno": -errno.EOPNOTSUPP, "minus_one": -1}
    rows = list(unsupported_rows(name))
    assert rows
    results = anyverbs.python(CALL_EACH, "--quiet", given=rows)
    for (symbol, _, kind), (value, error) in zip(rows, results, strict=True):
        assert error == errno.EOPNOTSUPP, symbol
        assert kind == "void" or value == returns[kind], symbol


@pytest.mark.parametrize(
    ("symbol", "node", "value"),
    [
        ("rsocket", "RDMACM_1.0", -1),
    ],
)
def test_answers_to_the_probes_of_real_clients(anyverbs, symbol, node, value):
    assert anyverbs.python(CALL_EACH, given=[[symbol, node]]) == [[value, errno.EOPNOTSUPP]]


def test_explain_names_the_unsupported_call(anyverbs):
    result = anyverbs("run", "--explain", sys.executable, "-c", "import ctypes; ctypes.CDLL(None).rsocket(2, 1, 0)")
    assert "rsocket refused (EOPNOTSUPP)" in result.stderr


def test_new_program_links_against_our_library(libraries, tmp_path):
    source = TABLES.parents[2] / "tests/cli/first_device.cpp"
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-libverbs"]
    subprocess.run(["c++", source, "-o", tmp_path / "program", *link], check=True)
    assert subprocess.run([tmp_path / "program"], capture_output=True, text=True, check=True).stdout == "any_0\n"


def test_newer_declarations_match_the_newest_headers(tmp_path):
    for folder in ("infiniband", "rdma"):
        (tmp_path / folder).symlink_to(conda_libraries().parent / "include" / folder)
    here = Path(__file__).parent
    flags = ["-std=c++20", "-fsyntax-only", "-DNEWEST_HEADERS", "-isystem", tmp_path, "-I", here.parents[1] / "src"]
    result = subprocess.run(["c++", *flags, here / "newer_layout.cpp"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
