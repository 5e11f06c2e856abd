"""What is wrong with a deployment."""


class ConfigError(ValueError):
    """A deployment that cannot run as written. The message names the field and the mend."""
