"""The throwaway process: reads a deployment as JSON, and prints the `Profile` of its model."""

import contextlib
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

from mstar.config import DeploymentConfig
from mstar.models.measuring.profile import Profile
from mstar.models.measuring.samples import Samples
from mstar.models.registry import model_class


def measure(config: DeploymentConfig) -> Profile:
    """Run the probes of a `MeasuredModel`, whose `config.checkpoint` is a folder."""
    model: Any = model_class(config.model)(config)
    folder, samples = Path(str(config.checkpoint)), Samples()
    model.read_configs(folder)
    pkgutil.resolve_name(model.probes)(model, folder, samples)
    return samples.fit()


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        profile = measure(DeploymentConfig.model_validate_json(sys.stdin.read()))
    print(json.dumps(profile))
