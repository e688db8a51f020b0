"""A Griffe extension that shows the package as its users see it."""
# mypy: disable-error-code="import-not-found"

import copy
import re
from collections.abc import Iterator

import griffe

KEYWORD = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)


def exported(module: griffe.Module) -> Iterator[griffe.Object | griffe.Alias]:
    """All that `__all__` names, here and in the modules that it names."""
    for name in module.exports or []:
        member = module[str(name)]
        yield from exported(member) if member.is_module else [member]


def list_keywords(item: griffe.Object) -> None:
    """A paragraph whose lines begin with "name: " describes keywords. Markdown would run those lines together."""

    def as_item(match: re.Match[str]) -> str:
        return "- " + ", ".join(f"`{name}`" for name in match[1].split(", ")) + ": "

    if item.docstring:
        first, *others = item.docstring.value.split("\n\n")
        others = [KEYWORD.sub(as_item, text) if KEYWORD.match(text) else text for text in others]
        item.docstring.value = "\n\n".join([first, *others])
    for member in item.members.values():
        if not member.is_alias:
            list_keywords(member)


def absorb_private_bases(kind: griffe.Class, public: set[str]) -> None:
    """A private base, such as that of a region, has no page. Its methods and bases appear as the class's own."""
    for base in kind.mro():
        if base.path in public:
            return
        kind.bases = base.bases
        for name, member in base.members.items():
            if name not in kind.members and name != "__init__":
                kind.set_member(name, copy.copy(member))


class AsUsersSeeIt(griffe.Extension):  # type: ignore[misc, unused-ignore]
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        list_keywords(pkg)
        classes = [pkg.modules_collection[item.canonical_path] for item in exported(pkg) if item.is_class]
        for kind in classes:
            absorb_private_bases(kind, {kind.path for kind in classes})

    def on_attribute(self, *, attr: griffe.Attribute, **_: object) -> None:
        """What a constructor assigns to an attribute is no default value."""
        if attr.labels == {"instance-attribute"}:
            attr.value = None
