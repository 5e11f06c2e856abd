"""From a path or a bundled name to a validated config."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from mstar.config.errors import ConfigError
from mstar.config.schema import DeploymentConfig


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(
    path: str | Path,
    overrides: Sequence[str] = (),
    *,
    check: Callable[[DeploymentConfig], list[str]] | None = None,
    **fields: object,
) -> DeploymentConfig:
    """Read a file or a bundled name, then apply `KEY=VALUE` overrides and the fields that are not None."""
    file = Path(path) if Path(path).is_file() else bundled_configs().get(str(path), Path(path))
    yaml = YAML(typ="safe", pure=True)
    try:
        data = yaml.load(file)
        for override in overrides:
            key, _, value = override.partition("=")
            data[key] = yaml.load(value)
        data.update({key: value for key, value in fields.items() if value is not None})
        config = DeploymentConfig.model_validate(data)
    except (OSError, YAMLError, ValidationError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if check and (faults := check(config)):
        raise ConfigError("\n".join(f"{path}: {fault}" for fault in faults))
    return config
