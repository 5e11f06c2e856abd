"""What any diffusion model can use: sequences, samplers, the step cache and Wan's VAE."""
