"""The deployment file: its schema and its loader."""

from mstar.config.errors import ConfigError
from mstar.config.loader import bundled_configs, load_config
from mstar.config.schema import DeploymentConfig, Limits, NodeGroup, Results, config_schema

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
