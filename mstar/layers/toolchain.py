"""What `torch.compile` needs of a host, checked without torch and before any weights are fetched."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig

from mstar.config import ConfigError

PROBE_TIMEOUT_S = 120


def check_toolchain(device_type: str) -> None:
    """Raise a `ConfigError` that names what the compiler would miss."""
    if device_type == "cpu":
        language, variable, usual = "C++", "CXX", ["g++"]
    else:  # Triton builds its launchers in C
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    names = [os.environ[variable]] if variable in os.environ else usual
    program = next(filter(None, map(shutil.which, names)), None)
    install = f"Install one (apt-get install {usual[0]}), name it in {variable}"
    if program is None:
        missing = f"a {language} compiler, but finds no {' or '.join(map(repr, names))}. {install}"
    elif failure := _failure_of(program, language, "stdlib.h"):
        missing = f"a {language} compiler, but {program} does not work: {failure}. {install}"
    elif failure := _failure_of(program, language, "Python.h"):
        missing = f"Python's headers: {failure}. Install them (apt-get install python3-dev)"
    elif device_type != "cpu" and importlib.util.find_spec("triton") is None:
        missing = "Triton. Install the version that this torch asks for"
    else:
        return
    raise ConfigError(f"model_kwargs.compile: on {device_type}, torch needs {missing}, or turn compile off.")


def _failure_of(program: str, language: str, header: str) -> str | None:
    """Why `program` cannot compile a file that includes `header`, if it cannot."""
    command = [program, "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", language.lower(), "-"]
    try:
        done = subprocess.run(
            command, input=f"#include <{header}>\n".encode(), capture_output=True, timeout=PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"it has not compiled one line after {PROBE_TIMEOUT_S} s"
    except OSError as error:
        return str(error)
    if done.returncode == 0:
        return None
    lines = done.stderr.decode(errors="replace").splitlines()
    return next((line for line in lines if "error" in line), f"it exits with {done.returncode}")
