"""The `anyverbs` command, which is a native program inside the package."""

import contextlib
import os
import signal
import sys

from anyverbs import _native

PROGRAM = os.path.join(os.path.dirname(_native.__file__), "bin", "anyverbs")


def main(*first_words: str) -> None:
    # Python ignores these two, and the user's program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # In the C locale it also sets this variable.
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as given:
        if b"\0LC_CTYPE=" not in b"\0" + given.read():
            os.environ.pop("LC_CTYPE", None)
    os.execv(PROGRAM, ["anyverbs", *first_words, *sys.argv[1:]])


def ssh() -> None:
    main("ssh")


if __name__ == "__main__":
    main()
