# Cosmos3-Super on 4 devices. Each holds about 126 GB of the transformer in bfloat16: SP shares the tokens, not the weights.
model: cosmos3_super
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    sp_size: 4
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
