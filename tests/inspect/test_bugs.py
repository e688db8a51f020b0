"""examples/bugs: each bug is reported with its true cause, and no corrected twin is reported at all."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

SOURCES = Path(__file__).parents[2] / "examples/bugs"
STATUS_CHECK_FAILED = 66

INFINIBAND, ETHERNET, MLX5 = ("--link", "infiniband"), ("--link", "ethernet"), ("--nic", "mlx5")
DEVICES = [INFINIBAND, ETHERNET, MLX5]

NEEDED_OPTIONS = {"too_much_locked": ("--memlock", "8M")}

# In these regular expressions, # stands for a hexadecimal number.
EXPLAINED = {
    "missing_attribute": [r"qp #: ibv_modify_qp refused \(EINVAL\): from INIT to RTR, .* lacks IBV_QP_MIN_RNR_TIMER$"],
    "surplus_attribute": [r"\(EINVAL\): from RESET to INIT, the mask must not have IBV_QP_QKEY$"],
    "no_global_route": [r"\(EINVAL\): a RoCE port needs a global route: set is_global"],
    "inline_too_long": [r"qp #: send refused: 200 bytes are inline, and max_inline_data is \d\d\."],
    "too_many_entries": [r"qp #: send refused: num_sge is 8, and max_send_sge is \d\."],
    "never_signalled": [r"qp #: send refused: all 16 slots are held. None of those requests is signalled"],
    "unknown_rkey": [r"refused the RDMA write: rkey 0x0 is unknown\.", r"completes with IBV_WC_REM_ACCESS_ERR"],
    "swapped_rkey": [r"refused the RDMA write: rkey # is unknown, but # is known. Convert its byte order"],
    "deregistered_rkey": [r"refused the RDMA read: rkey # has been deregistered"],
    "rkey_of_other_domain": [r"refused the RDMA write: rkey # belongs to another protection domain"],
    "region_lacks_right": [r"refused the RDMA read: rkey # lacks IBV_ACCESS_REMOTE_READ\."],
    "qp_lacks_right": [r"refused the RDMA write: its qp_access_flags lack IBV_ACCESS_REMOTE_WRITE\."],
    "write_past_end": [r"rkey # covers 4096 bytes at #, and the 100 bytes at # overrun it by 4 bytes"],
    "no_receive": [r"qp #: qp # had no receive posted, and rnr_retry is 3\."],
    "short_receive": [r"a message of 264 bytes from qp # does not fit its receive of 256\.", r"shorter than the 264"],
    "peer_not_ready": [r"qp # did not answer 8 tries: it is in INIT\."],
    "overrun_cq": [r"cq # has overrun: all its 3 entries wait to be polled, 3 from the receive queue of qp #\."],
    "flushed_batch": [
        r"lkey # covers 4096 bytes at #, and the 32 bytes at # start \d+ bytes (before it|after its end)",
        r"IBV_WC_WR_FLUSH_ERR, only because of the first error: IBV_WC_LOC_PROT_ERR on the RDMA write with wr_id 1\.",
    ],
    "too_much_locked": [r"ibv_reg_mr refused \(ENOMEM\): .* would lock 9437184 bytes, .* --memlock allows 8388608\."],
}


class Finding(NamedTuple):
    severity: str
    kind: str
    words: str
    places: dict[str, str]  # For each stack trace, text from the line of main() that it must name.
    fails_anyway: bool = False


FOUND = {
    "buffer_reused": Finding(
        "error",
        "buffer-changed",
        r"the buffer at # of the RDMA write with wr_id [012] changed before",
        {"posted": "post_rdma("},
    ),
    "cleared_after_post": Finding(
        "error",
        "buffer-changed",
        r"the buffer at # of the RDMA read with wr_id 0 changed before the NIC had filled it",
        {"posted": "post_rdma("},
    ),
    "missing_fence": Finding(
        "error",
        "missing-fence",
        r"the RDMA write with wr_id 2 sends from the buffer that the RDMA read with wr_id 1 had yet to fill",
        {"posted": "IBV_WR_RDMA_WRITE", "the earlier work was posted": "IBV_WR_RDMA_READ"},
    ),
    "deregistered_too_soon": Finding(
        "error",
        "region-in-use",
        r"ibv_dereg_mr takes away memory of lkey # while the send with wr_id 0 still uses it",
        {"posted": "post_send(", "deregistered": "ibv_dereg_mr(", "registered": "register_memory("},
        fails_anyway=True,
    ),
    "unmapped_too_soon": Finding(
        "error",
        "region-in-use",
        r"munmap takes away memory of lkey # while the RDMA read with wr_id 0 still uses it",
        {"posted": "post_rdma(", "unmapped": "munmap(", "registered": "register_memory("},
    ),
    "stale_after_free": Finding(
        "error",
        "stale-region",
        r"a send or a write uses 64 bytes at # under key #, but munmap has taken that memory away",
        {"posted": "post_rdma(", "unmapped": "free(message)", "registered": "register_memory("},
    ),
    "stale_after_munmap": Finding(
        "error",
        "stale-region",
        r"a peer's request uses 64 bytes at # under key #, but munmap has taken that memory away",
        {"unmapped": "munmap(", "registered": "register_memory("},
    ),
    "overlapping_receives": Finding(
        "error",
        "overlapping-receives",
        r"wr_id 1, of 296 bytes at #, shares 40 bytes with that of wr_id 0, of 296 bytes",
        {"posted": "post_receive("},
    ),
    "one_receive_buffer": Finding(
        "advice",
        "overlapping-receives",
        r"wr_id 0 and 1 are both posted to the 256 bytes at #",
        {"posted": "post_receive("},
    ),
    "small_cq": Finding(
        "advice",
        "cq-overrun",
        r"cq # has 15 entries, and with qp # the queues that use it can hold 32 work requests",
        {"the queue pair was created": "create_qp(", "the completion queue was created": "queue_depth - 1"},
    ),
    "psn_mismatch": Finding(
        "error",
        "peer-mismatch",
        r"sq_psn is 0x5000, and the peer's rq_psn is 0x3000\.",
        {"posted": "post_rdma(", "created": "open_pair("},
        fails_anyway=True,
    ),
    "mtu_mismatch": Finding(
        "error",
        "peer-mismatch",
        r"have a path_mtu of 1024 and 512 bytes",
        {"posted": "post_rdma(", "created": "open_pair("},
    ),
    "read_depth_mismatch": Finding(
        "error",
        "peer-mismatch",
        r"max_rd_atomic is 8, and the peer's max_dest_rd_atomic only 1\.",
        {"posted": "post_rdma(", "created": "open_pair("},
    ),
    "destroyed_handle": Finding(
        "error",
        "bad-handle",
        r"ibv_dereg_mr was given a memory region that has been destroyed",
        {"used": "if (mr != nullptr)", "destroyed": "check(ibv_dereg_mr(", "created": "register_memory("},
    ),
    "copied_handle": Finding(
        "error",
        "bad-handle",
        r"ibv_dereg_mr was given # .* no handle of this process. .* not a copy",
        {"used": "ibv_dereg_mr(&kept)"},
        fails_anyway=True,
    ),
    "unacknowledged_event": Finding(
        "error",
        "unacknowledged-events",
        r"a completion queue is destroyed with 1 of its events not acknowledged",
        {"noticed": "ibv_destroy_cq(", "created": "create_cq("},
    ),
    "leaked_queues": Finding(
        "advice",
        "leak",
        r"^5 completion queues were still there when the context was closed",
        {"created": "create_cq("},
    ),
}

BROKEN_BY_CHAOS = {
    "polling_last_byte": "server: the end of the message is here, and its start is not",
    "reply_before_completion": "client: the reply is here, and the send has not completed",
    "order_across_qps": "server: the notice is here, and the data is not",
}

ALL = [*EXPLAINED, *FOUND, *BROKEN_BY_CHAOS]


class Run(NamedTuple):
    status: int
    said: str
    findings: list[dict]


@pytest.fixture(scope="module")
def programs(build):
    if re.search(r"(?m)^ANYVERBS_SANITIZE:STRING=.", (build / "CMakeCache.txt").read_text()):
        pytest.skip("the bugs are not built with a sanitizer, which would stop several of them first")
    return build / "examples/bugs"


@pytest.fixture
def on_each_device(anyverbs, programs, tmp_path):
    """Runs a program on all devices at once, since some of them wait."""

    def run(program, *options):
        def on(device):
            report = tmp_path / device[1]
            reporting = ["--report", report] if "--check" in options else []
            needed = NEEDED_OPTIONS.get(program.removesuffix("-fixed"), ())
            result = anyverbs("run", *device, *needed, *options, *reporting, "--", programs / program)
            lines = report.read_text().splitlines() if reporting else []
            return Run(result.returncode, result.stderr, [json.loads(line) for line in lines])

        with ThreadPoolExecutor(len(DEVICES)) as pool:
            return dict(zip(DEVICES, pool.map(on, DEVICES), strict=True))

    return run


def says(text, words):
    return re.search(words.replace("#", "0x[0-9a-f]+"), text, re.MULTILINE) is not None


def without_seed(text):
    return re.sub(r"anyverbs: .* --seed \d+.*\n", "", text)


def test_every_example_is_tested_and_listed():
    assert sorted(ALL) == sorted(source.stem for source in SOURCES.glob("*.cpp"))
    assert re.findall(r"(?m)^\| \[\w+\]\((\w+)\.cpp\)", (SOURCES / "README.md").read_text()) == ALL


@pytest.mark.parametrize("name", EXPLAINED)
def test_failure_is_explained(on_each_device, name):
    for device, run in on_each_device(name).items():
        if name == "no_global_route" and device != ETHERNET:
            assert (run.status, run.said) == (0, "")
            continue
        assert run.status == 1, run.said
        for words in EXPLAINED[name]:
            assert says(run.said, rf"^anyverbs\[\d+\]: .*{words}"), run.said


def test_swapped_key_is_shown_both_ways(on_each_device):
    for run in on_each_device("swapped_rkey").values():
        used, meant = (int(key, 16) for key in re.search(r"rkey (\w+) is unknown, but (\w+)", run.said).groups())
        assert used.to_bytes(4, "big") == meant.to_bytes(4, "little")


@pytest.mark.parametrize("name", FOUND)
def test_misuse_is_found(on_each_device, name):
    wanted = FOUND[name]
    source = (SOURCES / f"{name}.cpp").read_text().splitlines()
    # A program that gives up leaves its objects behind, and work whose memory has gone may happen to be retried.
    consequences = ["leak"] * wanted.fails_anyway + ["stale-region"] * (wanted.kind == "region-in-use")
    for run in on_each_device(name, "--check").values():
        assert run.status == (1 if wanted.fails_anyway else STATUS_CHECK_FAILED if wanted.severity == "error" else 0)
        (found,) = (finding for finding in run.findings if finding["kind"] not in consequences)
        assert (found["severity"], found["kind"], found["program"]) == (wanted.severity, wanted.kind, name)
        assert says(found["message"], wanted.words), found["message"]
        assert "anyverbs[{pid}]: {severity} [{kind}]: {message}\n".format(**found) in run.said

        outermost = {stack["role"]: stack["frames"][-1] for stack in found["stacks"]}
        assert outermost.keys() == wanted.places.keys()
        for role, frame in outermost.items():
            assert (frame["function"], Path(frame["file"]).name) == ("main", f"{name}.cpp")
            assert wanted.places[role] in source[frame["line"] - 1]
            assert "main at {file}:{line}\n".format(**frame) in run.said


def test_overrun_that_happens_is_an_error(on_each_device):
    for run in on_each_device("overrun_cq", "--check").values():
        assert [found["severity"] for found in run.findings if found["kind"] == "cq-overrun"] == ["advice", "error"]


@pytest.mark.parametrize("name", BROKEN_BY_CHAOS)
def test_assumption_holds_until_chaos(on_each_device, name):
    for run in on_each_device(name).values():
        assert (run.status, run.said) == (0, "")
    for run in on_each_device(name, "--chaos").values():
        assert (run.status, without_seed(run.said)) == (1, f"{BROKEN_BY_CHAOS[name]}\n"), run.said


@pytest.mark.parametrize("name", ALL)
def test_twin_is_not_reported(on_each_device, name):
    for options in (["--check"], ["--check", "--chaos"]):
        for run in on_each_device(f"{name}-fixed", *options).values():
            assert (run.status, run.said, run.findings) == (0, "", []), run.said
