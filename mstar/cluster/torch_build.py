"""Which accelerator the installed torch is built for, found without importing it."""

import contextlib
import importlib.util
import runpy
from pathlib import Path


def built_for() -> str | None:
    """One of cuda, hip and xpu, or None for a CPU build."""
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        with contextlib.suppress(OSError):
            version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # only constants
            return next((kind for kind in ("cuda", "hip", "xpu") if version.get(kind)), None)
    return None
