# Cosmos3-Super as two replicas of TP 4, on 8 devices. Each holds about 32 GB of the transformer in bfloat16.
model: cosmos3_super
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3, 4, 5, 6, 7]
    tp_size: 4
  # A VAE within each replica's own ranks, so that neither depends on the other.
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0, 4]
