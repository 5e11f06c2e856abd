"""What the model was trained with for actions: the robots' domains, the canvases and the views."""

from typing import Literal, NamedTuple

Mode = Literal["policy", "forward_dynamics", "inverse_dynamics"]
ViewPoint = Literal[
    "ego_view", "third_person_view", "wrist_view", "concat_view", "top_down_2d_view", "video_game_view"
]


class Domain(NamedTuple):
    id: int
    width: int | None  # of one action. None where there is no usual one


DOMAINS = {
    "no_action": Domain(0, None),
    "av": Domain(1, 9),
    "camera_pose": Domain(2, 9),
    "hand_pose": Domain(3, 57),
    "pusht": Domain(4, 2),
    "libero": Domain(5, None),
    "umi": Domain(6, 10),
    "bridge_orig_lerobot": Domain(7, 10),
    "droid_lerobot": Domain(8, 10),
    "robomind-franka": Domain(8, 10),
    "galbot": Domain(9, 30),
    "robomind-franka-dual": Domain(12, 20),
    "robomind-ur": Domain(13, 10),
    "agibotworld": Domain(15, 29),
    "agibot_gear_gripper": Domain(15, 29),
    "agibot_gear_gripper_ext": Domain(15, 29),
    "fractal": Domain(20, 10),
    # These are in NVIDIA's framework, and not in diffusers.
    "embodiment_b": Domain(9, 30),
    "embodiment_c_gripper": Domain(15, 29),
    "embodiment_c_gripper_ext": Domain(15, 29),
    "xdof_yam": Domain(16, 20),
    "molmoact2_yam": Domain(16, 20),
    "abc_yam": Domain(16, 20),
    "robotwin": Domain(17, 14),
    "drawanything": Domain(21, 3),
    "behavior1k_lerobot": Domain(22, 23),
    "maniparena": Domain(23, 20),
}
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


def canvas_for(width: int, height: int, tier: int) -> tuple[int, int]:
    """The one whose shape is nearest to a picture's."""
    side, *oblong = CANVASES[tier]
    canvases = [(side, side), *(each for long, short in oblong for each in ((long, short), (short, long)))]
    return min(canvases, key=lambda canvas: abs(canvas[1] / canvas[0] - height / width))
