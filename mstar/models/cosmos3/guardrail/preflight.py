"""What would keep NVIDIA's checker from loading, found before the checkpoint's weights are downloaded."""

import pkgutil

from mstar.models.cosmos3.guardrail.files import GATED, TEXT_MODEL, fetch
from mstar.models.cosmos3.options import NVIDIA_CHECKER, check_installed, not_loaded


def prepare_checker(checker: str | None) -> None:
    """For a throwaway process, since the package imports torch."""
    if checker:
        check_installed(checker)
    if checker != NVIDIA_CHECKER:
        return
    fetch(GATED)
    try:
        pkgutil.resolve_name(checker)
    except Exception as error:
        error.add_note(
            "- it needs a torchvision from the same index as torch, and OpenCV's libgl1 and libglib2.0-0"
        )
        raise not_loaded(checker, error) from error
    fetch(TEXT_MODEL)  # last, since it is large
