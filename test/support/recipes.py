"""NVIDIA's recipe, as arguments for the unmodified diffusers pipeline. It shares no code with the product."""


def text_arguments(arguments, has_negative=True):
    """For a prompt in plain words with no full stop. Actions keep the pipeline's own caption."""
    if "action" in arguments:
        return {"use_system_prompt": False}
    frames, fps, size = (
        arguments["num_frames"],
        arguments.get("fps", 24),
        "{height}x{width}".format(**arguments),
    )
    facts = f"This image is of {size} resolution."
    if frames > 1:
        facts = f"The video is {frames / fps:.1f} seconds long and is of {fps:.0f} FPS. "
        facts += f"This video is of {size} resolution."
    negative = f"{arguments['negative_prompt']}. {facts}" if "negative_prompt" in arguments else facts
    switches = dict.fromkeys(["use_system_prompt", "add_resolution_template", "add_duration_template"], False)
    return {"prompt": f"{arguments['prompt']}. {facts}", **switches} | (
        {"negative_prompt": negative} if has_negative else {}
    )


def with_even_sigmas(pipeline, shift):
    scheduler = type(pipeline.scheduler).from_config(
        {**pipeline.scheduler.config, "use_karras_sigmas": False, "flow_shift": shift}
    )
    parts = {name: each for name, each in pipeline.components.items() if name != "scheduler"}
    even = type(pipeline)(
        **parts, scheduler=scheduler, enable_safety_checker=False, use_native_flow_schedule=True
    )
    even.set_progress_bar_config(disable=True)
    return even


def as_nvidia_runs(pipeline, arguments):
    guidance, shift = (
        (1, 10) if "action" in arguments else (4, 3) if arguments["num_frames"] == 1 else (6, 10)
    )
    return with_even_sigmas(pipeline, shift), {"guidance_scale": guidance} | arguments | text_arguments(
        arguments
    )
