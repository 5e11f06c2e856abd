"""Values that remember where they were written."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mstar.config.errors import FieldPath, name_field, name_value

LONGEST_MESSAGE = 800


class Origin(NamedTuple):
    """A line of a file, or a flag, which has no line."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class Finding(NamedTuple):
    """A fault and where it stands."""

    origin: Origin
    path: FieldPath
    message: str

    def __str__(self) -> str:
        message, half = self.message, LONGEST_MESSAGE // 2
        if len(message) > LONGEST_MESSAGE:  # it quotes a name from the file
            message = f"{message[:half]}...{message[-half:]}"
        return ": ".join(filter(None, [str(self.origin), name_field(self.path), message]))


@dataclass(frozen=True)
class Item:
    """A scalar, a list of items or a mapping of items. Aliases share items, so none is ever changed."""

    value: Any
    origin: Origin

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def origin_of(self, path: FieldPath) -> Origin:
        """Where a field stands, or else the nearest thing around it."""
        item = self
        for part in path:
            if part == 0 and not isinstance(item.value, list):  # one value in place of a list
                continue
            try:
                inner = item.value[part]
            except (LookupError, TypeError):
                break
            if not isinstance(inner, Item):
                break
            item = inner
        return item.origin

    def with_value(self, path: FieldPath, new: "Item") -> "Item":
        """A copy with `new` at `path`. The index after the last adds to a list."""
        if not path:
            return new
        part, rest, absent = path[0], path[1:], Item(None, new.origin)
        if isinstance(part, int):
            items = [] if self.value is None else self.value if isinstance(self.value, list) else [self]
            if part > len(items):
                raise ValueError(f"there is no item {part}; the list has {len(items)}, counted from 0")
            changed = [*items, absent][part].with_value(rest, new)
            return replace(self, value=[*items[:part], changed, *items[part + 1 :]])
        if self.value is not None and not isinstance(self.value, dict):
            mend = (
                "; give an index first, as in node_groups.0.tp_size" if isinstance(self.value, list) else ""
            )
            raise ValueError(f"{name_value(self.value)} has no key {part}{mend}")
        members = self.value or {}
        return replace(self, value={**members, part: members.get(part, absent).with_value(rest, new)})

    @classmethod
    def of(cls, value: object, origin: Origin) -> "Item":
        if isinstance(value, dict):
            return cls({key: cls.of(each, origin) for key, each in value.items()}, origin)
        return cls([cls.of(each, origin) for each in value] if isinstance(value, list) else value, origin)
