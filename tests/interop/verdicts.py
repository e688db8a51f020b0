"""What the NIC may say of a third-party program that succeeds. Anything else is a false alarm, and fails the test."""

import re
from typing import NamedTuple


class Expected(NamedTuple):
    client: str  # The name of the program.
    words: str  # A regular expression to find in the message.
    reason: str

    def covers(self, client, message):
        return client == self.client and re.search(self.words, message) is not None


_NO_QUEUE_PAIR = Expected("qperf", "id->qp is null", "its server calls rdma_destroy_qp for an id with no queue pair")

# Errors that --check is right to report, by kind.
TRUE_ERRORS = {
    "bad-handle": [_NO_QUEUE_PAIR],
    "buffer-changed": [
        Expected(
            "ucx_perftest",
            "of the RDMA write",
            "it marks its last put by changing the buffer that all puts share, after a fence and not a flush",
        ),
        Expected(
            "qemu-system-x86_64",
            "of the RDMA write",
            "it writes the pages of a running guest, and sends those that changed again",
        ),
    ],
    "cq-overrun": [
        Expected(
            "python3",
            "1001 signalled requests wait|all its 1000 entries wait to be polled, 1000 from the send queue",
            "rdma-core's test_full_sq_bad_flow fills a send queue of 1024 over a completion queue of 1000",
        ),
    ],
    "region-in-use": [
        Expected(
            "python3",
            "a message has come for the receive",
            "rdma-core's test_mr_rereg_addr moves a region from under a posted receive, to see it fail",
        ),
    ],
}

# Failures that do happen, and so are rightly explained.
TRUE_FAILURES = [
    _NO_QUEUE_PAIR,
    Expected(
        "fio", r"refused \(EBUSY\)", "it destroys its completion queue before its queue pair, and keeps its regions"
    ),
    Expected(
        "qperf", r"refused \(EBUSY\)", "it frees its domain before its region, and with rdma_cm keeps its queue pair"
    ),
    Expected(
        "qperf",
        "is lost|did not answer|IBV_WC_RETRY_EXC_ERR",
        "it floods its peer for a set time, and either may leave with work outstanding",
    ),
    *(
        Expected(client, "is lost", "it runs a protocol of its own over UD, which resends")
        for client in ("ucx_perftest", "mpirun", "fi_pingpong")
    ),
    Expected("rping", r"rdma_get_cm_event refused \(EBADF\)", "it destroys its channel without joining the reader"),
    *(
        Expected(client, "send refused: it needs RTS", "it posts a last send to a queue pair that it never connected")
        for client in ("ceph", "ceph-mon", "ceph-osd")
    ),
    Expected("fabric-tests", "", "it tests failures on purpose"),
    Expected("python3", "", "rdma-core's suite tests failures on purpose"),
]

# Clients that rely on more than the specification, and so may fail under --chaos. By a part of the test's name.
RELY_ON_MORE = {
    "test_mckey": "mckey destroys its queue pair straight after posting unsignalled sends, which need not have left",
    "test_rxd_adds_large_tagged_messages": "rxd closes without waiting for its last acknowledgement to leave",
    "ib_write_lat -a": "ib_write_lat takes the last byte of a write for all of it, and leaves before the rest has come",
}


def false_errors(findings):
    return [
        finding
        for finding in findings
        if finding["severity"] == "error"
        and not any(
            true.covers(finding["program"], finding["message"]) for true in TRUE_ERRORS.get(finding["kind"], ())
        )
    ]


def false_explanations(client, output):
    lines = re.findall(r"anyverbs\[\d+\]: (?!error \[|advice \[|findings that repeated|\d+ more like)(.*)", output)
    return [line for line in lines if not any(true.covers(client, line) for true in TRUE_FAILURES)]


def lost_race_at_exit(status, output):
    """That reader of rping's may get to exit(-1) before the main thread, which has finished, gets to exit(0)."""
    last_words = r"DISCONNECT EVENT.*the event channel has been destroyed\nrdma_get_cm_event: Bad file descriptor\n"
    return status == 255 and re.search(last_words, output, re.DOTALL) and not re.search("fail|error|mismatch", output)
