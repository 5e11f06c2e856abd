# Cosmos3-Nano on 1 device. Each holds about 29 GB of the transformer in bfloat16.
model: cosmos3
node_groups:
  - node_names: [dit]
    ranks: [0]
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
