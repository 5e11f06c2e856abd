"""`model: diffusers`: any stock pipeline, unmodified, with each call of its denoiser as a step."""
