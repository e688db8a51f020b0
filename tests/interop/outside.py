"""Runs installers in the network that the suite has left, since its own has no way to a package mirror."""

import json
import subprocess
import sys


class Outside:
    """Make one before the suite moves to its own network: there is no way back for an ordinary user."""

    def __init__(self):
        self.helper = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, *command):
        """Returns the command's status and output."""
        print(json.dumps([str(word) for word in command]), file=self.helper.stdin, flush=True)
        return json.loads(self.helper.stdout.readline())

    def close(self):
        self.helper.terminate()
        self.helper.communicate()


def serve():
    for line in sys.stdin:
        done = subprocess.run(
            json.loads(line),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            umask=0o022,
            check=False,
        )
        print(json.dumps([done.returncode, done.stdout]), flush=True)


if __name__ == "__main__":
    serve()
