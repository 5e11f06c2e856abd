"""The memory that NVIDIA's checker takes, computed without torch. A test holds it to the real models."""

TEXT_WEIGHTS = 1_503_300_000  # Qwen3-0.6B in bfloat16. Its head counts apart, in case it is not loaded tied
DETECTOR_WEIGHTS = 109_400_000  # RetinaFace on a ResNet-50, in float32

ADDED_TOKENS = 512  # the chat template, which states the policy, and an answer of at most 128
CACHE_PER_TOKEN = 28 * 2 * 8 * 128 * 2  # layers, keys and values, heads, their size, bfloat16
LAYER_PER_TOKEN = 28_000  # what one layer works on
# Of one frame. As for the VAE, a convolution counts with a copy of its input and its output.
DETECTOR_PER_PIXEL = 260


def standing_bytes(*, is_on_cpu: bool) -> int:
    """The weights live in the host's memory. An accelerator has a copy only while a check runs."""
    return TEXT_WEIGHTS + DETECTOR_WEIGHTS if is_on_cpu else 0


def prompt_check_bytes(tokens: int, *, is_on_cpu: bool) -> int:
    weights = 0 if is_on_cpu else TEXT_WEIGHTS
    return weights + (tokens + ADDED_TOKENS) * (CACHE_PER_TOKEN + LAYER_PER_TOKEN)


def frames_check_bytes(pixels: int, *, is_on_cpu: bool) -> int:
    """`pixels` are one frame's. The clip is blurred where it lies, so its length does not matter."""
    weights = 0 if is_on_cpu else DETECTOR_WEIGHTS
    return weights + pixels * DETECTOR_PER_PIXEL
