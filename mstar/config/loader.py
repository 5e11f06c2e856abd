"""From a file and flags to a validated config, or to a list of all that is wrong with them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from mstar.config.diagnosis import field_faults, meant_key, outline, readable_entries, rule_faults
from mstar.config.document import Document, Unreadable, parse
from mstar.config.errors import MOST_FAULTS, ConfigError, Fault, name_value
from mstar.config.files import read_file
from mstar.config.overrides import FIELD_PATH, apply_overrides, read_path
from mstar.config.schema import DeploymentConfig
from mstar.config.tree import Finding, Item, Origin

MOST_SHOWN = 50

Check = Callable[[DeploymentConfig], list[str]]


def load_config(
    path: str | Path, overrides: Sequence[str] = (), *, check: Check | None = None, **fields: object
) -> DeploymentConfig:
    """Read a file or a bundled name, then apply `KEY=VALUE` overrides and the fields that are not None.

    `check` returns further faults, or raises them as the lines of a `ConfigError`, each in the form
    "node_groups[1].node_names: ...". Where the config has faults of its own, `check` gets a stand-in in which
    only `model` and the `node_names` are real.
    """
    try:
        document = parse(read_file(path), Origin(str(path), 1))
        root = _deployment(document)
    except Unreadable as error:
        raise _refusal(error.findings) from None
    root, findings = apply_overrides(root, overrides, fields)
    return _validate(root, findings + document.findings, check)


def load_flags(
    base: Mapping[str, object], overrides: Sequence[str] = (), *, check: Check | None = None, **fields: object
) -> DeploymentConfig:
    """As `load_config`, for a command that has no file."""
    return _validate(*apply_overrides(Item.of(dict(base), Origin("")), overrides, fields), check)


def _validate(root: Item, findings: list[Finding], check: Check | None) -> DeploymentConfig:
    data = root.plain()
    try:
        config = DeploymentConfig.model_validate(data)
    except ValidationError as error:
        entries = readable_entries(data)
        faults = [*field_faults(error), *rule_faults(entries)]
        if check and (stand_in := outline(data, entries)):
            # A node that seems to be on no rank may be among the names that could not be read.
            all_read = all(entry.node_names for entry in entries)
            faults += [each for each in _ask(check, stand_in) if all_read or each.path != ("node_groups",)]
        told = {finding.path for finding in findings}
        findings += [_locate(root, fault) for fault in faults if fault.path not in told]
        findings += [
            Finding(Origin(""), (), each["msg"]) for each in error.errors() if each["type"] == "environment"
        ]
        raise _refusal(findings) from None
    findings += [_locate(root, fault) for fault in (_ask(check, config) if check else [])]
    if findings:
        raise _refusal(findings)
    return config


def _deployment(document: Document) -> Item:
    """The top-level mapping, less the keys that are there only to hold an anchor."""
    root = document.root
    if not isinstance(root.value, dict):
        found = "is empty" if root.value is None else f"holds {name_value(root.value)}"
        message = f"the file {found}; a deployment is a mapping with the keys model: and node_groups:"
        raise Unreadable(*document.findings, Finding(root.origin, (), message))
    holders = {key for key in document.anchor_keys if not _resembles_a_field(key)}
    return replace(root, value={key: item for key, item in root.value.items() if key not in holders})


def _resembles_a_field(key: str) -> bool:
    return meant_key((key,), cutoff=0.85) is not None


def _ask(check: Check, config: DeploymentConfig) -> list[Fault]:
    try:
        lines = check(config)
    except ConfigError as error:
        lines = str(error).splitlines()
    matches = [
        (line, re.fullmatch(rf"({FIELD_PATH}): (.*)", line, re.DOTALL)) for line in lines[:MOST_FAULTS]
    ]
    return [Fault(read_path(match[1]), match[2]) if match else Fault((), line) for line, match in matches]


def _locate(root: Item, fault: Fault) -> Finding:
    """A flag that takes part in a fault is the likelier cause, since the file may be fine without it."""
    origins = [root.origin_of(path) for path in (fault.path, *fault.involves)]
    return Finding(
        next((each for each in origins if each.line is None), origins[0]), fault.path, fault.message
    )


def _refusal(findings: Iterable[Finding]) -> ConfigError:
    ordered = sorted(findings, key=lambda each: (each.origin.line is None, each.origin.line or 0))
    lines = list(dict.fromkeys(map(str, ordered)))
    if len(lines) > MOST_SHOWN:
        more = len(lines) - MOST_SHOWN if len(lines) < MOST_FAULTS else "many"
        lines[MOST_SHOWN:] = [f"and {more} more faults"]
    return ConfigError("\n".join(lines))
