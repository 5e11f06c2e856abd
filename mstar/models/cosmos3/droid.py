"""The DROID policy, as NVIDIA's own server runs it. It was trained on joint positions, and not on poses."""

from collections.abc import Sequence

WIDTH = 8  # 7 joints and the gripper
PICTURE = 640, 540  # the wrist camera, above the two outside cameras at half size
CAMERAS = (
    "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
    "third-person perspective views of the scene from opposite sides, with the robot visible."
)


def is_named_by(checkpoint: str) -> bool:
    """Its files do not tell it from the base model, so its name has to."""
    return "policy-droid" in checkpoint.lower()


def flip_gripper(row: Sequence[float]) -> tuple[float, ...]:
    """From the robot's terms to the model's, or back."""
    return *row[: WIDTH - 1], 1 - row[WIDTH - 1]
