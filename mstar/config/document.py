"""From YAML or JSON text to a tree of items.

The tree is built from ruamel's events. Its loader stops at the first fault, and has no limit on the values
that it reads or that aliases expand to.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader, ReaderError

from mstar.config.errors import FieldPath
from mstar.config.scalars import check_characters, read_plain
from mstar.config.tree import Finding, Item, Origin

MAX_DEPTH = 32
MAX_VALUES = 50_000  # with every alias expanded
CHARACTERS_PER_VALUE = 32  # long text counts as several, or aliases of it could fill the memory

STANDARD = "tag:yaml.org,2002:"
TAGS: dict[str, Any] = {"int": int, "float": int | float, "bool": bool, "null": type(None), "str": str}
BAD_INDENT = re.compile(r"^ *([\t\xa0])[ \t\xa0]*(?=[^\s#])", re.MULTILINE)
# What comes along when text is copied from elsewhere, and the parser has no word for.
STRAYS = {
    r"(^|\s)(//|/\*)": "comments start with #, and JSON has none",
    r"^(<{7}|={7}|>{7})": "finish the merge whose markers are left here",
    r"^\s*```": "remove the lines of the Markdown fence",
    r"[:-]\xa0": "replace the no-break space here or just above with a plain space",
}


class Unreadable(Exception):
    """A fault after which the rest of the text means nothing."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


class Document(NamedTuple):
    root: Item
    findings: list[Finding]
    anchor_keys: set[str]  # the top-level keys under which stands an anchor that is used


def parse(text: str, origin: Origin) -> Document:
    """Read one document. Its items have lines if `origin` has one."""
    is_json = text.lstrip().startswith(("{", "["))
    indents = [] if is_json else _indent_findings(text, origin)
    if not indents:
        return _Builder(text, origin).document()
    for width in (2, 4, 8):  # a guess at the editor's, good only for finding the other faults
        spaced = "\n".join(line.expandtabs(width) for line in text.replace("\xa0", " ").split("\n"))
        try:
            document = _Builder(spaced, origin).document()
        except Unreadable:
            continue
        return document._replace(findings=indents + document.findings)
    raise Unreadable(*indents)


def _indent_findings(text: str, origin: Origin) -> list[Finding]:
    findings = []
    for at, line in enumerate(text.split("\n")):
        if found := BAD_INDENT.match(line):
            what = "a tab" if found[1] == "\t" else "a no-break space"
            findings.append(Finding(_at(origin, at), (), f"the line is indented with {what}; use spaces"))
    return findings


def _at(origin: Origin, line_from_0: int) -> Origin:
    return origin if origin.line is None else origin._replace(line=line_from_0 + 1)


class _Reader(Reader):
    """YAML allows a tab wherever it separates and does not indent. ruamel's scanner knows only spaces."""

    def peek(self, index: int = 0) -> str:
        character = super().peek(index)
        return " " if character == "\t" else character


@dataclass
class _Anchor:
    item: Item
    values: int
    depth: int
    path: FieldPath


class _Builder:
    def __init__(self, text: str, origin: Origin) -> None:
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.Reader = _Reader
        self.text = text
        self.lines = text.split("\n")
        self.origin = origin
        self.events: Iterator[Any] = self.yaml.parse(text)
        self.findings: list[Finding] = []
        self.anchors: dict[str, _Anchor] = {}
        self.anchor_keys: set[str] = set()
        self.values = 0
        self.deepest = 0

    def document(self) -> Document:
        root = Item(None, self.origin)
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if not isinstance(event, events.DocumentStartEvent):
                continue
            item = self._item(self._next(), ())
            if root.value is None:
                root = item
            elif item.value is not None:
                raise self._stop(event, (), "a second document starts here; keep one deployment in a file")
            self._count(event, (), 1, 0)
        return Document(root, self.findings, self.anchor_keys)

    def _next(self) -> Any:
        try:
            return next(self.events)
        except MarkedYAMLError as error:
            line, message = error.problem_mark.line, _explain(error, self.lines)
        except ReaderError as error:
            line = self.text.count("\n", 0, error.position)
            message = f"character U+{error.character:04X} is not text; remove it, or save the file as UTF-8"
        except (ValueError, OverflowError, AssertionError):  # what ruamel raises for these
            line, message = 0, "the text has an escape or a %YAML version that does not exist; remove it"
        raise Unreadable(*self.findings, Finding(_at(self.origin, line), (), message))

    def _item(self, event: Any, path: FieldPath, *, is_key: bool = False) -> Item:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, path)
        values, deepest, self.deepest = self.values, self.deepest, 0
        self._count(event, path, 1, 0)
        value: object
        if isinstance(event, events.ScalarEvent):
            self._count(event, path, len(event.value) // CHARACTERS_PER_VALUE, 0)
            value = self._scalar(event, path, is_key)
        else:
            is_list = isinstance(event, events.SequenceStartEvent)
            if event.tag not in (None, STANDARD + ("seq" if is_list else "map")):
                self._note(event, path, _no_tags(event.tag))
            value = self._list(path) if is_list else self._mapping(path)
        item = Item(value, self._origin(event))
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(item, self.values - values, self.deepest - len(path), path)
        self.deepest = max(self.deepest, deepest)
        return item

    def _alias(self, event: Any, path: FieldPath) -> Item:
        if not (anchor := self.anchors.get(event.anchor)):
            message = (
                f"the alias *{event.anchor} has no anchor that ends above it; define &{event.anchor} first"
            )
            raise self._stop(event, path, message)
        self._count(event, path, anchor.values, anchor.depth)
        self.anchor_keys.update(map(str, anchor.path[:1]))
        return anchor.item

    def _scalar(self, event: Any, path: FieldPath, is_key: bool) -> object:
        tag = event.tag and event.tag.removeprefix(STANDARD)
        try:
            text = check_characters(event.value)
            if tag and tag not in TAGS:
                raise ValueError(_no_tags(event.tag))
            if not event.style:
                self._check_plain(event, is_key)
            if is_key or tag == "str" or (event.style and not tag):
                return text
            value = read_plain(text)
            if tag and not isinstance(value, TAGS[tag]):
                raise ValueError(f"the value is no !!{tag}; remove the tag")
        except ValueError as error:
            self._note(event, path, str(error))
            return event.value.encode(errors="replace").decode()
        return value

    def _check_plain(self, event: Any, is_key: bool) -> None:
        if is_key and event.value.startswith(("//", "/*")):
            raise ValueError("comments start with #, and JSON has none; remove this one")
        # "- 0" above a further indented "- 3" is the one value "0 - 3" to YAML.
        for line in self.lines[event.start_mark.line + 1 : event.end_mark.line + 1]:
            if line.lstrip().startswith("- "):
                raise ValueError(
                    "the next item is indented further and runs into this one; line up the dashes"
                )

    def _list(self, path: FieldPath) -> list[Item]:
        items: list[Item] = []
        while not isinstance(event := self._next(), events.SequenceEndEvent):
            items.append(self._item(event, (*path, len(items))))
        return items

    def _mapping(self, path: FieldPath) -> dict[str, Item]:
        own: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        while not isinstance(event := self._next(), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                raise self._stop(event, path, "a key must be a plain name; is this a template left unfilled?")
            key = self._item(event, path, is_key=True).value
            item = self._item(self._next(), (*path, key))
            if key in own:
                first = f", first on line {own[key].origin.line}" if self.origin.line else ""
                mend = "merge several as <<: [*first, *second]" if key == "<<" else "keep one"
                self._note(event, (*path, key), f"duplicate key{first}; {mend}")
            own[key] = replace(item, origin=self._origin(event))
            if key == "<<":
                for source in reversed(item.value) if isinstance(item.value, list) else [item]:
                    if isinstance(source.value, dict):
                        merged |= source.value
                    else:
                        self._note(event, path, "<< merges mappings only; write it as <<: *anchor")
        own.pop("<<", None)
        return merged | own

    def _count(self, event: Any, path: FieldPath, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, len(path) + depth)
        if self.deepest > MAX_DEPTH:
            raise self._stop(event, path[:1], f"the nesting is deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            message = f"the file has more than the limit of {MAX_VALUES} values, with each alias expanded"
            raise self._stop(event, path[:1], message)

    def _origin(self, event: Any) -> Origin:
        return _at(self.origin, event.start_mark.line)

    def _note(self, event: Any, path: FieldPath, message: str) -> None:
        self.findings.append(Finding(self._origin(event), path, message))

    def _stop(self, event: Any, path: FieldPath, message: str) -> Unreadable:
        return Unreadable(*self.findings, Finding(self._origin(event), path, message))


def _no_tags(tag: str) -> str:
    return f"the tag {tag.replace(STANDARD, '!!')} is not read here; write the plain value"


def _explain(error: MarkedYAMLError, lines: list[str]) -> str:
    """The parser's complaint, and what most often causes it."""
    context, problem = error.context or "", error.problem or ""
    start = (error.context_mark or error.problem_mark).line
    nearby = "\n".join(lines[max(0, error.problem_mark.line - 3) : error.problem_mark.line + 1])
    strays = [mend for pattern, mend in STRAYS.items() if re.search(pattern, nearby, re.MULTILINE)]
    if strays:
        mend = strays[0]
    elif "escape" in problem:
        mend = "put text with backslashes in single quotes, or double each backslash"
    elif "flow" in context or "quoted" in context:
        mend = f"look for a missing comma, quote or bracket from line {start + 1} on"
    else:
        mend = "check the indentation and the space after each colon, here and above, and quote odd text"
    return f"this is not valid YAML or JSON ({problem}); {mend}"
