"""A MkDocs hook that adds Doxygen's pages to the site, and an index of their names for the site's search."""
# mypy: disable-error-code="import-not-found"

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

HERE = Path(__file__).parent


def run_doxygen(output: Path) -> None:
    if not shutil.which("doxygen"):
        raise PluginError("The C++ reference needs doxygen. Install it, or build with ./dev docs")
    variables = {"REFERENCE_OUTPUT": str(output), "REFERENCE_PYTHON": shlex.quote(sys.executable)}
    if subprocess.run(["doxygen", HERE / "Doxyfile"], cwd=HERE.parents[1], env=os.environ | variables).returncode:
        raise PluginError("Doxygen complains of the headers: see above")


def member_links(compound: ElementTree.Element) -> str:
    """Each name once, with a link to its first overload."""
    links: dict[str, str] = {}
    for member in compound.findall("member"):
        name = member.findtext("name", "")
        if member.get("protection") is None and member.get("kind") != "friend":
            links.setdefault(name, f"[`{name}`](cpp/{member.findtext('anchorfile')}#{member.findtext('anchor')})")
    return ", ".join(links.values())


def index_text(tags: ElementTree.Element) -> str:
    compounds = {compound.findtext("name", ""): compound for compound in tags.findall("compound")}
    text = "\n[Open the C++ reference](cpp/annotated.html){ .md-button }\n"
    for name, space in sorted(compounds.items()):
        if space.get("kind") != "namespace" or not name.startswith("anyverbs"):
            continue
        text += f"\n## Namespace `{name}`\n\n{member_links(space)}\n"
        for kind in sorted(entry.text or "" for entry in space.findall("class")):
            title = f"[`{kind.removeprefix('anyverbs::')}`](cpp/{compounds[kind].findtext('filename')})"
            text += f"\n### {title}\n\n{member_links(compounds[kind])}\n"
    return text


def on_files(files: Files, config: MkDocsConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        html = Path(folder, "html")
        run_doxygen(html.parent)
        for path in filter(Path.is_file, html.rglob("*")):
            files.append(File.generated(config, f"reference/cpp/{path.relative_to(html)}", content=path.read_bytes()))
        tags = ElementTree.parse(html.with_name("tags.xml")).getroot()
    files.src_uris["reference/cpp.md"].content_string += index_text(tags)
