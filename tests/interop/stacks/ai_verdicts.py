"""What the NIC may say of the AI stacks, beside the lists in verdicts.py."""

from verdicts import Expected

_LOST_RAIL = "fault rule|port is down|IBV_EVENT_PORT_|IBV_WC_RETRY_EXC_ERR"

# Failures that are rightly explained when a test takes a rail away.
WITH_A_LOST_RAIL = [
    Expected("nccl", _LOST_RAIL, "the test has cut a rail under its requests"),
    Expected("mooncake", _LOST_RAIL, "the test has cut a rail under its requests"),
    Expected("mooncake", "did not answer", "a host that loses a port destroys the queue pairs on it, and tells nobody"),
]

# Errors that --check is right to report, by kind.
GLOO_ERRORS = {
    "buffer-changed": [
        Expected(
            "gloo_job",
            "of the RDMA write",
            "it sends notifications and empty chunks from memory that is still in use, and their receiver ignores them",
        )
    ]
}
