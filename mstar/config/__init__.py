"""The deployment file: its schema and its loader."""

from mstar.config.errors import ConfigError
from mstar.config.files import bundled_configs
from mstar.config.json_schema import config_schema
from mstar.config.loader import load_config
from mstar.config.schema import DeploymentConfig, Limits, NodeGroup, Results

__all__ = [
    "ConfigError",
    "DeploymentConfig",
    "Limits",
    "NodeGroup",
    "Results",
    "bundled_configs",
    "config_schema",
    "load_config",
]
