"""Control videos, and what diffusers' unmodified modular pipeline makes of them."""

import functools

import numpy as np
import torch

from test.support import clips, cosmos3

SIZE = 48, 32


def frames(hint, count):
    """Each hint's are its own."""
    return [each.rotate(180 * (hint != "depth")) for each in clips.moving(count + len(hint), *SIZE)[-count:]]


def clip(hint, count, rate=10):
    return clips.encode(frames(hint, count), rate=rate, **clips.LOSSLESS)


def uris(count, *hints, rate=10):
    return {hint: cosmos3.data_uri(clip(hint, count, rate), "video/mp4") for hint in hints}


@functools.cache
def pipeline(folder):
    from diffusers import Cosmos3OmniBlocks

    pipe, stock = Cosmos3OmniBlocks().init_pipeline(), cosmos3.pipeline(folder)
    pipe.update_components(
        **{name: getattr(stock, name) for name in ("transformer", "vae", "text_tokenizer")}
    )
    pipe.disable_safety_checker()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def reference(prompt, seed, count, hints, *, scheduler=None, **arguments):
    pipe, stock = pipeline(cosmos3.checkpoint()), cosmos3.pipeline(cosmos3.checkpoint()).scheduler
    pipe.update_components(scheduler=scheduler or type(stock).from_config(stock.config))
    made = pipe(
        prompt=prompt,
        control_videos={hint: frames(hint, count) for hint in hints},
        generator=torch.Generator().manual_seed(seed),
        output="videos",
        **{"width": SIZE[0], "height": SIZE[1], "fps": 10.0} | arguments,
    )
    return np.stack([np.asarray(each) for each in made])
