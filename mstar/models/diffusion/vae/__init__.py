"""The Wan VAE, a causal video autoencoder, run one latent frame at a time."""
