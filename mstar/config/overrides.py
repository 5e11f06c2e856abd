"""What the command line changes in a file."""

import re
from collections.abc import Mapping, Sequence

from mstar.config.document import MAX_DEPTH, Unreadable, parse
from mstar.config.errors import FieldPath, without_password
from mstar.config.scalars import check_characters, read_plain
from mstar.config.tree import Finding, Item, Origin

FIELD_PATH = r"[^\s.\[\]:=]+(?:\.[^\s.\[\]:=]+|\[[0-9]+\])*"


def read_path(key: str) -> FieldPath:
    """From node_groups.0.ranks or node_groups[0].ranks."""
    parts = re.findall(r"[^.\[\]]+", key)
    return (parts[0], *(int(part) if re.fullmatch("[0-9]{1,9}", part) else part for part in parts[1:]))


def apply_overrides(
    root: Item, overrides: Sequence[str], fields: Mapping[str, object]
) -> tuple[Item, list[Finding]]:
    """Apply each `KEY=VALUE` in turn, and then the flags that were given."""
    findings: list[Finding] = []
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        origin, path = Origin(f"--set {without_password(key)}"), FieldPath()
        try:
            if not equals or not re.fullmatch(FIELD_PATH, key) or len(read_path(key)) > MAX_DEPTH:
                raise ValueError("write KEY=VALUE, as in limits.max_n=2 or node_groups.0.tp_size=2")
            path = read_path(key)
            if text.startswith(("[", "{", '"', "'")):
                item, found, _ = parse(text, origin)
                findings += [each._replace(path=path + each.path) for each in found]
            else:  # the shell has taken the quotes off, so a colon or a # in it is text
                item = Item(read_plain(check_characters(text)), origin)
            root = root.with_value(path, item)
        except ValueError as error:
            findings.append(Finding(origin, path, str(error)))
        except Unreadable as error:
            findings += error.findings
    for name, value in fields.items():
        origin = Origin("--" + name.replace("_", "-"))
        if value == "":  # most likely a shell variable that is not set
            findings.append(Finding(origin, (), "the value is empty; give one, or leave the flag out"))
        elif value is not None:
            root = root.with_value((name,), Item.of(value, origin))
    return root, findings
