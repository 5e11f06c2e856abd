"""`python -m demo.train [vae] [transformer]` trains the demonstration model, and writes it into the package.

It takes about an hour on one CPU core. It is seeded, but another CPU rounds otherwise.
"""

import sys

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, UniPCMultistepScheduler

from demo.transformer import make_tokenizer, train_transformer
from demo.vae import train_vae
from mstar.models.cosmos3.demo import FOLDER

VAE_STEPS, TRANSFORMER_STEPS = 6000, 12000


def main(parts: list[str]) -> None:
    torch.set_num_threads(1)
    if "vae" in parts:
        torch.manual_seed(0)
        train_vae(VAE_STEPS).bfloat16().save_pretrained(FOLDER / "vae")
    if "transformer" in parts:
        torch.manual_seed(0)
        vae = AutoencoderKLWan.from_pretrained(FOLDER / "vae")
        transformer = train_transformer(vae, TRANSFORMER_STEPS)
        vae.register_to_config(_name_or_path="")  # which would be this machine's path
        Cosmos3OmniPipeline(
            transformer=transformer.bfloat16(),
            text_tokenizer=make_tokenizer(),
            vae=vae.bfloat16(),
            scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
            enable_safety_checker=False,
        ).save_pretrained(FOLDER)


if __name__ == "__main__":
    main(sys.argv[1:] or ["vae", "transformer"])
