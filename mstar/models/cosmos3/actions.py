"""What the model was trained with for actions: the robots' domains, the canvases and the views."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Mode = Literal["policy", "forward_dynamics", "inverse_dynamics"]
ViewPoint = Literal[
    "ego_view", "third_person_view", "wrist_view", "concat_view", "top_down_2d_view", "video_game_view"
]


class Embodiment(NamedTuple):
    id: int
    width: int | None  # of one action. None where there is no usual one


DOMAINS = {
    "no_action": Embodiment(0, None),
    "av": Embodiment(1, 9),
    "camera_pose": Embodiment(2, 9),
    "hand_pose": Embodiment(3, 57),
    "pusht": Embodiment(4, 2),
    "libero": Embodiment(5, None),
    "umi": Embodiment(6, 10),
    "bridge_orig_lerobot": Embodiment(7, 10),
    "droid_lerobot": Embodiment(8, 10),
    "robomind-franka": Embodiment(8, 10),
    "galbot": Embodiment(9, 30),
    "robomind-franka-dual": Embodiment(12, 20),
    "robomind-ur": Embodiment(13, 10),
    "agibotworld": Embodiment(15, 29),
    "agibot_gear_gripper": Embodiment(15, 29),
    "agibot_gear_gripper_ext": Embodiment(15, 29),
    "fractal": Embodiment(20, 10),
    # These are in NVIDIA's framework, and not in diffusers.
    "embodiment_b": Embodiment(9, 30),
    "embodiment_c_gripper": Embodiment(15, 29),
    "embodiment_c_gripper_ext": Embodiment(15, 29),
    "xdof_yam": Embodiment(16, 20),
    "molmoact2_yam": Embodiment(16, 20),
    "abc_yam": Embodiment(16, 20),
    "robotwin": Embodiment(17, 14),
    "drawanything": Embodiment(21, 3),
    "behavior1k_lerobot": Embodiment(22, 23),
    "maniparena": Embodiment(23, 20),
}
WIDTH_BY_DATA_SET = ("hand_pose", "libero")  # NVIDIA takes their width from the rows
# By tier: the side of the square canvas, and the long and short sides of the others. Each may stand or lie.
CANVASES = {
    256: (256, (320, 256), (320, 192)),
    480: (640, (736, 544), (832, 480)),
    704: (960, (1088, 832), (1280, 704)),
    720: (960, (1104, 832), (1280, 720)),
}
FRAMINGS: dict[ViewPoint, str] = {
    "ego_view": "is captured from a first-person perspective looking at the scene",
    "third_person_view": "is captured from a third-person perspective looking towards the agent "
    "from the front",
    "wrist_view": "is captured from a wrist-mounted camera",
    "concat_view": "contains concatenated views from multiple camera perspectives",
    "top_down_2d_view": "is captured from a top-down view of a flat 2D scene",
    "video_game_view": "is captured from an in-game camera perspective in a virtual environment",
}

# The DROID policy was trained on joint positions, and not on poses. These are as NVIDIA's server has them.
DROID_WIDTH = 8  # 7 joints and the gripper
DROID_PICTURE = 640, 540  # the wrist camera, above the two outside cameras at half size
DROID_CAMERAS = (
    "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
    "third-person perspective views of the scene from opposite sides, with the robot visible."
)


def flip_gripper(row: Sequence[float]) -> tuple[float, ...]:
    """Turn a row of DROID's from the robot's terms to the model's, or back."""
    return *row[: DROID_WIDTH - 1], 1 - row[DROID_WIDTH - 1]


def canvas_for(width: int, height: int, tier: int) -> tuple[int, int]:
    """Return the canvas whose shape is nearest to a picture's."""
    side, *oblong = CANVASES[tier]
    canvases = [(side, side), *(each for long, short in oblong for each in ((long, short), (short, long)))]
    return min(canvases, key=lambda canvas: abs(canvas[1] / canvas[0] - height / width))
