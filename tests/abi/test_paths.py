"""The views of /sys and /dev/infiniband."""

import errno
import ipaddress
import os
import re
import stat
import subprocess

import pytest

DEVICE = "/sys/class/infiniband/any_0"


def nics(count):
    return ["--nic", ",".join(["generic"] * count)]


@pytest.mark.parametrize("count", [1, 3, 8])
def test_each_device_is_listed(anyverbs, count):
    def listing(folder):
        return anyverbs.output("run", *nics(count), "ls", folder).split()

    nodes = [f"uverbs{i}" for i in range(count)]
    assert listing("/sys/class/infiniband") == [f"any_{i}" for i in range(count)]
    assert listing("/sys/class/infiniband_verbs/") == ["abi_version", *nodes]
    assert listing("//dev//infiniband") == ["rdma_cm", *nodes]


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_files_agree_with_the_verbs(anyverbs, link):
    options = [*nics(8), "--link", link]
    script = """
        from pathlib import Path
        result = {
            device.name: {str(f.relative_to(device)): f.read_text().strip() for f in device.rglob("*") if f.is_file()}
            for device in Path("/sys/class/infiniband").iterdir()
        }
    """
    views = anyverbs.python(script, *options)
    version = anyverbs.output("--version").split()[1]
    reports = re.findall(r"^(\w+)\n((?:  .*\n)+)", anyverbs.output("devices", *options), re.MULTILINE)
    assert len(reports) == len(views) == 8
    for name, report in reports:
        files = views[name]
        assert files["fw_ver"] == version
        assert f"GUID    {files['node_guid'].replace(':', '')}\n" in report
        assert f"{files['ports/1/link_layer']}, active, LID {int(files['ports/1/lid'], 16)}\n" in report
        gids = re.findall(r"GID (\d+) +(\S+)(.*)", report)
        assert len(gids) == sum(path.startswith("ports/1/gids/") for path in files)
        for index, address, kind in gids:
            assert ipaddress.ip_address(files[f"ports/1/gids/{index}"]) == ipaddress.ip_address(address)
            assert files[f"ports/1/gid_attrs/types/{index}"] == ("RoCE v2" if "v2" in kind else "IB/RoCE v1")
            assert files.get(f"ports/1/gid_attrs/ndevs/{index}") == ("lo" if link == "ethernet" else None)


def test_everyday_tools(anyverbs):
    script = f"""
        set -e
        ls -la {DEVICE}/ /dev/infiniband >/dev/null
        realpath {DEVICE} {DEVICE}/../.. {DEVICE}/device/driver
        ls {DEVICE}/device/net
        cat /sys/class/infiniband/*/ports/1/state
        cd {DEVICE}/ports/1 && cat pkeys/0
        test -c /dev/infiniband/uverbs0 -a -r /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0
        test ! -e /dev/infiniband/uverbs1
    """
    assert anyverbs.output("run", "bash", "-c", script).splitlines() == [
        "/sys/devices/anyverbs.0/infiniband/any_0",
        "/sys/devices/anyverbs.0",
        "/sys/bus/anyverbs/drivers/anyverbs",
        "lo",
        "4: ACTIVE",
        "0xffff",
    ]


def test_every_stat_sees_a_character_device(anyverbs):
    script = """
        import ctypes, platform, struct
        libc, node, here = ctypes.CDLL(None), b"/dev/infiniband/uverbs0", -100
        abi, mode_offset = {"x86_64": (1, 24), "aarch64": (0, 16)}[platform.machine()]
        calls = {
            "stat": (node, ...), "lstat": (node, ...), "fstatat": (here, node, ..., 0),
            "__xstat": (abi, node, ...), "__lxstat": (abi, node, ...), "__fxstatat": (abi, here, node, ..., 0),
        }
        result = []
        for name, arguments in calls.items():
            for function in (libc[name], libc[name + "64"]):
                out = ctypes.create_string_buffer(256)
                function(*(out if argument is ... else argument for argument in arguments))
                result += struct.unpack_from("I", out, mode_offset)
    """
    assert [stat.S_IFMT(mode) for mode in anyverbs.python(script)] == [stat.S_IFCHR] * 12


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        (f"{DEVICE}/../..", "/sys/devices/anyverbs.0"),
        ("/sys/class/infiniband", "/sys/class/infiniband"),
        ("/dev/infiniband/uverbs0", "/dev/infiniband/uverbs0"),
        ("/sys/class/infiniband/any_1", None),
        ("/usr/lib/..", "/usr"),
    ],
)
def test_every_realpath_hides_the_tree(anyverbs, path, resolved):
    script = """
        import ctypes
        libc, path, out = ctypes.CDLL(None), given.encode(), ctypes.create_string_buffer(4096)
        result = []
        for name, *rest in [
            ["realpath", out], ["realpath", None], ["__realpath_chk", out, 4096], ["canonicalize_file_name"]
        ]:
            function = libc[name]
            function.restype = ctypes.c_char_p
            answer = function(path, *rest)
            result.append(answer and answer.decode())
    """
    assert anyverbs.python(script, given=path) == [resolved] * 4


def test_errors(anyverbs):
    script = """
        import ctypes, os
        libc = ctypes.CDLL(None, use_errno=True)
        file = given.encode() + b"/fw_ver"
        result = []
        for function, *arguments in [
            (libc.open, file, os.O_WRONLY), (libc.open, file, os.O_TRUNC), (libc.fopen, file, b"r+"),
            (libc.open, b"/dev/infiniband/new", os.O_CREAT, 0o600),
            (libc.open, file + b"/." * 2020, 0), (libc.open, file + b"x", 0), (libc.open, None, 0),
        ]:
            ctypes.set_errno(0)
            function(*arguments)
            result.append(ctypes.get_errno())
    """
    expected = [errno.EACCES] * 4 + [errno.ENAMETOOLONG, errno.ENOENT, errno.EFAULT]
    assert anyverbs.python(script, given=DEVICE) == expected


def test_other_paths_are_untouched(anyverbs, tmp_path):
    lookalike = tmp_path / "sys/class/infiniband"
    lookalike.mkdir(parents=True)
    (lookalike / "mine").touch()
    script = """
        ls /sys/class /sys/class/net /sys/class/infiniband_mad /dev/infinibandx 2>&1
        ls sys/class/infiniband "$PWD"/sys/class/*
        umask 027; echo text >made; stat -c %a made; cat made; rm made
    """
    bare = subprocess.run(
        ["sh", "-c", script], cwd=tmp_path, env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True, check=True
    )
    assert bare.stdout.endswith("640\ntext\n")
    assert anyverbs.output("run", "sh", "-c", script, cwd=tmp_path) == bare.stdout
