"""Stop an image's build when its torch is not for the device that was asked for."""

import sys

import torch

# Every build runs on the CPU.
RUNTIMES = {"cpu": True, "cuda": torch.version.cuda, "rocm": torch.version.hip, "xpu": torch.version.xpu}


def main(variant: str) -> None:
    if variant not in RUNTIMES:
        sys.exit(f"TORCH_VARIANT: {variant!r} is not one of {', '.join(RUNTIMES)}")
    if not RUNTIMES[variant]:
        sys.exit(
            f"torch {torch.__version__} is no {variant} build; set TORCH_INDEX_URL to the index that has one"
        )


if __name__ == "__main__":
    main(sys.argv[1])
