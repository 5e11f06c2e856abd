"""The schema for editors."""

from typing import Any

from mstar.config.schema import ASIDE, DeploymentConfig

EMPTY: dict[str, Any] = {"enum": [None, "", [], {}]}


def config_schema() -> dict[str, Any]:
    """A JSON Schema that takes the lenient spellings too. The rules between fields are beyond it."""
    schema = DeploymentConfig.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["patternProperties"] = {ASIDE: {}}
        for name, field in section["properties"].items():
            if name not in section.get("required", ()):
                _also_allow(field, EMPTY)
    entries = schema["properties"]["node_groups"]
    entries["minItems"] = 1
    _also_allow(entries, entries["items"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _also_allow(field: dict[str, Any], form: dict[str, Any]) -> None:
    rules = {key: field.pop(key) for key in list(field) if key not in ("title", "description", "default")}
    if rules:
        field["anyOf"] = [*rules.get("anyOf", [rules]), form]
