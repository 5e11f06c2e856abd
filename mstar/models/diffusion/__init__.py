"""The framework that diffusion families share. docs/add-a-model.md shows how one is written.

In the HTTP process, `model` accepts a `request`, and `flow` serves it by calling the steps of the nodes
`denoiser`, `vae_encoder` and `vae_decoder` on the ranks.
"""
