"""What any diffusion model for pictures, video and sound can use: inputs, sampling and output files."""
