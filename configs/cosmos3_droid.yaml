# The Cosmos3-Nano policy for DROID robots, on 1 device. It holds about 29 GB of the transformer in bfloat16.
model: cosmos3_droid
node_groups:
  - node_names: [dit]
    ranks: [0]
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
