"""Doxygen's input filter: prints a header with its plain comments marked as documentation."""

import re
import sys
from pathlib import Path


def as_prose(text: str) -> str:
    """An indented line is an example. Elsewhere, what Doxygen would take for a tag or a command is only text."""
    if text.startswith("    "):
        return f"<br>`{text.strip()}`<br>"
    pieces = text.split("`")
    pieces[::2] = [re.sub(r"([<>&@#%\\])", r"\\\1", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def convert(lines: list[str]) -> list[str]:
    converted = []
    for number, line in enumerate(lines):
        code, slashes, text = line.partition("//")
        if not slashes or code.count('"') % 2:
            converted.append(line)
        elif re.match(r" (NOLINT|namespace|clang-format)", text):
            converted.append(code)
        elif number == 0:
            converted.append(f"/// @file\n///{as_prose(text)}")
        else:
            converted.append(f"{code}///{'<' if code.strip() else ''} {as_prose(text.removeprefix(' '))}")
    return converted


if __name__ == "__main__":
    # Doxygen would make a dead link for a private nested class.
    header = re.sub(r"(?ms)^private:$.*?(?=^(};|public:|protected:))", "", Path(sys.argv[1]).read_text())
    print("\n".join(convert(header.splitlines())))
