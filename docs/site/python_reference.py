"""A MkDocs hook that writes the pages of the Python reference, and fails the build if they lack a public name."""
# mypy: disable-error-code="import-not-found"

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
MODULES = {
    "cm": "Connection manager",
    "mlx5": "mlx5 devices",
    "efa": "EFA devices",
    "ethernet": "Raw Ethernet",
    "triggered": "Triggered queues",
}
# The names of `anyverbs` itself are too many for one page. They are grouped by the private module or the name of their
# definition, and what is listed nowhere goes with the queues.
TOPICS = {
    "connections": ("Connections", "_listener _connection _batches _tensors _hosts"),
    "devices": ("Backends and devices", "_backend Backend _devices _attributes Owner"),
    "memory": ("Memory", "_memory _buffers _sizes Access Slice RemoteBuffer"),
    "queues": ("Queues and work", ""),
    "endpoint": ("Direct endpoint", "_endpoint"),
    "errors": ("Errors", "_errors"),
    "testing": ("Faults and pytest fixtures", "_faults pytest_plugin _cluster"),
}
TITLES = {page: title for page, (title, _) in TOPICS.items()} | MODULES
ENUM_OPTIONS = "    options:\n      separate_signature: false\n      show_labels: false\n"

Item: TypeAlias = griffe.Object | griffe.Alias


def types_in(item: Item) -> Iterator[str]:
    """The paths of all that the parameters of a function, or of a class's methods, are annotated with."""
    if item.is_class:
        for name, member in item.members.items():
            if name == "__init__" or not name.startswith("_"):
                yield from types_in(member)
    elif item.is_function:
        for annotation in (parameter.annotation for parameter in item.parameters):
            parts = annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else []
            yield from (part.canonical_path for part in parts if isinstance(part, griffe.ExprName))


def private_types(package: griffe.Module, items: list[Item]) -> list[Item]:
    """The aliases and sets of keywords that the signatures of `items` use, and that no module exports."""
    paths = {path for item in items for path in types_in(item) if path.startswith("anyverbs.")}
    paths = {package.modules_collection[path].canonical_path for path in paths}
    return [package.modules_collection[path] for path in sorted(paths - {item.canonical_path for item in items})]


def page_of(item: Item) -> str:
    origin = set(item.canonical_path.split("."))
    owners = {page: own.split() for page, (_, own) in TOPICS.items()} | {name: [name] for name in MODULES}
    return next((page for page, own in owners.items() if origin.intersection(own)), "queues")


def public_items() -> dict[str, list[Item]]:
    """What each page must show."""
    package = griffe.load("anyverbs", search_paths=[ROOT / "python"], allow_inspection=False)
    items = [package[name] for name in package.exports if name not in MODULES]
    items += [item for name, item in package["pytest_plugin"].functions.items() if name.startswith("anyverbs_")]
    items += [package["_cluster.Cluster"], package["_cluster.ClusterFault"]]
    items += [package[name][member] for name in MODULES for member in package[name].exports]
    items = sorted(items, key=lambda item: not item.is_function) + private_types(package, items)
    return {page: [item for item in items if page_of(item) == page] for page in TITLES}


def is_enum(item: Item) -> bool:
    return bool(item.is_class and any("enum." in str(base) for kind in [item, *item.mro()] for base in kind.bases))


def page_text(page: str, items: list[Item]) -> str:
    # Every member is a heading, so without a low weight they would bury the guides in the results of a search.
    text = f"---\nsearch:\n  boost: 0.1\n---\n# {TITLES[page]}\n\n"
    if page == "testing":
        text += "Do not call the three fixtures. Name one as a parameter of a test, and pytest supplies it.\n\n"
    if page in MODULES:
        text += f"These names are in the module `anyverbs.{page}`.\n\n"
        text += f"::: anyverbs.{page}\n    options:\n      members: false\n      show_root_heading: false\n"
        text += "      show_root_toc_entry: false\n\n"
    return text + "\n".join(f"::: {item.path}\n{ENUM_OPTIONS if is_enum(item) else ''}" for item in items)


def index_text(pages: dict[str, list[Item]]) -> str:
    text = "\n## Every name, by topic\n\n| Topic | Names |\n|---|---|\n"
    for page, items in pages.items():
        names = ", ".join(f"[`{item.name}`][{item.path}]" for item in items if "._" not in item.path)
        text += f"| [{TITLES[page]}](python/{page}.md) | {names} |\n"
    return text


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = public_items()
    for page, items in pages.items():
        files.append(File.generated(config, f"reference/python/{page}.md", content=page_text(page, items)))
    files.src_uris["reference/python.md"].content_string += index_text(pages)


def anchors_of(item: Item) -> Iterator[str]:
    yield item.path
    if item.is_class:
        inherited = [name for base in item.mro() if base.name.endswith("Base") for name in base.members]
        yield from (f"{item.path}.{name}" for name in [*item.members, *inherited] if not name.startswith("_"))


def on_post_build(config: MkDocsConfig) -> None:
    for page, items in public_items().items():
        shown = set(re.findall(r'<h\d id="(.*?)"', Path(config.site_dir, f"reference/python/{page}.html").read_text()))
        if missing := [anchor for item in items for anchor in anchors_of(item) if anchor not in shown]:
            logging.getLogger("mkdocs.hooks").warning("The Python reference lacks %s", ", ".join(missing))
