"""A MkDocs hook that lets one text serve both GitHub and the site.

A page may link to any file or folder of the repository. Each such target becomes a page under repository/, and the
link is pointed at it. A link to something that does not exist is left for MkDocs to report.
"""
# mypy: disable-error-code="import-not-found"

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
ALWAYS = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples"]  # The navigation names these.
BROWSABLE = ("examples", "include")  # Other folders list their files without links, which keeps the site small.
LANGUAGES = {".c": "c", ".cpp": "cpp", ".cu": "cuda", ".hpp": "cpp", ".py": "python", ".pyi": "python", ".sh": "sh"}
LANGUAGES |= {".cmake": "cmake", ".json": "json", ".toml": "toml", ".yml": "yaml"}
UNSEARCHED = "---\nsearch:\n  exclude: true\nhide: [toc]\n---\n"

FENCE = r"^ *(?P<fence>`{3,})(?s:.*?)^ *(?P=fence)$"
LINK = re.compile(rf"{FENCE}|`[^`]*`|\]\((?P<target>[^\s():#]+)(?P<anchor>#[^\s()]*)?\)", re.MULTILINE)
NAMED_BY_FILE = re.compile(rf"{FENCE}|\[(?P<name>[a-z/-]+\.md)\]\((?P<page>[\w./-]*(?P=name))", re.MULTILINE)
ROW = re.compile(rf"{FENCE}|(?P<row>^ *\|.*)", re.MULTILINE)


def page_for(path: Path) -> str:
    """Where a file or folder of the repository stands on the site."""
    name = re.sub(r"(^|/)\.", r"\1dot-", path.relative_to(ROOT).as_posix())  # Web servers hide dotted names.
    if path.is_dir():
        return f"repository/{name}/index.md"
    return f"repository/{name.removesuffix('.md')}.md"


def text_for(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    name = path.relative_to(ROOT).as_posix()
    if path.is_file():
        return f"{UNSEARCHED}# {name}\n\n``````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}\n``````\n"
    children = sorted(child for child in path.iterdir() if child.name != "__pycache__")
    item = "- [`{0}`]({0})\n" if name.startswith(BROWSABLE) else "- `{0}`\n"
    return f"{UNSEARCHED}# {name}/\n\n" + "".join(item.format(child.name + "/" * child.is_dir()) for child in children)


def relink(text: str, folder: Path, page: str, locate: Callable[[Path], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        target = (folder / match["target"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return match[0]
        return f"]({posixpath.relpath(locate(target), posixpath.dirname(page) or '.')}{match['anchor'] or ''})"

    return LINK.sub(replace, text)


def name_links(text: str, folder: Path) -> str:
    """A link whose text is a page's file name gets the page's title, since the site shows no file names."""

    def replace(match: re.Match[str]) -> str:
        path = folder / (match["page"] or "")
        title = re.match("# (.*)", path.read_text()) if path.is_file() else None
        return f"[{title[1]}]({match['page']}" if title else match[0]

    return NAMED_BY_FILE.sub(replace, text)


def unescape_bars(text: str) -> str:
    """In a table, GitHub wants a backslash before a bar in code, and Python-Markdown would show that backslash."""

    def in_row(match: re.Match[str]) -> str:
        return re.sub("`[^`]*`", lambda code: code[0].replace(r"\|", "|"), match[0]) if match["row"] else match[0]

    return ROW.sub(in_row, text)


def on_files(files: Files, config: MkDocsConfig) -> None:
    own = {Path(file.abs_src_path): file for file in files if file.abs_src_path and file.inclusion.is_included()}
    places = {path: file.src_uri for path, file in own.items()} | {ROOT / "docs": "index.md", ROOT: "index.md"}
    waiting = [(path.parent, file, file.content_string) for path, file in own.items() if path.suffix == ".md"]

    def locate(path: Path) -> str:
        if path not in places and (path / "README.md").exists():
            return locate(path / "README.md")
        if path not in places:
            places[path] = page_for(path)
            file = File.generated(config, places[path], content="")
            files.append(file)
            waiting.append((path if path.is_dir() else path.parent, file, text_for(path)))
        return str(places[path])

    for path in filter(Path.exists, (ROOT / name for name in ALWAYS)):
        locate(path)
    while waiting:
        folder, file, text = waiting.pop()
        file.content_string = unescape_bars(relink(name_links(text, folder), folder, file.src_uri, locate))
