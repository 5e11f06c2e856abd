# Cosmos3-Super on 2 devices. Each holds about 63 GB of the transformer in bfloat16.
# The mesh that `mstar suggest cosmos3_super --devices 2` chooses for devices of 80 GB.
model: cosmos3_super
node_groups:
  - node_names: [dit]
    ranks: [0, 1]
    tp_size: 2
  - node_names: [vae_decoder]
    ranks: [0, 1]
    sp_size: 2
  - node_names: [vae_encoder]
    ranks: [0]
