"""Which edits of a deployment file a running server can apply."""

from mstar.config.errors import ConfigError
from mstar.config.schema import DeploymentConfig

LIVE_FIELDS = (
    "node_groups",
    "limits",
    "request_defaults",
    "max_seq_len",
    "max_concurrent_requests",
    "max_queued_requests",
    "max_restarts",
    "startup_timeout_s",
    "step_timeout_s",
    "drain_timeout_s",
    "results",
)
WITHOUT_EFFECT = ("kv_cache", "sharding_config", "autocast_dtype")  # an edit of the last shows in dtype


def check_live_edit(old: DeploymentConfig, new: DeploymentConfig) -> None:
    """Raise `ConfigError` where going from `old` to `new` takes a restart of the server."""
    fixed = [name for name in DeploymentConfig.model_fields if name not in (*LIVE_FIELDS, *WITHOUT_EFFECT)]
    changed = [name for name in fixed if getattr(old, name) != getattr(new, name)]
    changed += [
        f"results.{name}"
        for name in ("folder", "database")
        if getattr(old.results, name) != getattr(new.results, name)
    ]
    if changed:
        raise ConfigError(
            f"{', '.join(changed)}: this cannot change while serving; restart the server for it"
        )


def with_live_fields(own: DeploymentConfig, leaders: DeploymentConfig) -> DeploymentConfig:
    """A host's own config, whose paths may differ from the leader's, with the leader's edits."""
    return own.model_copy(update={name: getattr(leaders, name) for name in LIVE_FIELDS})
