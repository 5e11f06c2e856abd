# Cosmos3-Nano as two replicas of TP 2, on 4 devices. Each holds about 14 GB of the transformer in bfloat16.
model: cosmos3
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 2
  # A VAE within each replica's own ranks, so that neither depends on the other.
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0, 2]
