# Cosmos3-Nano on 2 devices. Each holds about 29 GB of the transformer in bfloat16: SP shares the tokens, not the weights.
model: cosmos3
node_groups:
  - node_names: [dit]
    ranks: [0, 1]
    sp_size: 2
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
