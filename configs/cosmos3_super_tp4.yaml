# Cosmos3-Super on 4 devices. Each holds about 32 GB of the transformer in bfloat16.
model: cosmos3_super
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 4
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
