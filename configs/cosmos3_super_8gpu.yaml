# Cosmos3-Super on 8 devices. Each holds about 63 GB of the transformer in bfloat16.
# The mesh that `mstar suggest cosmos3_super --devices 8` chooses for devices of 80 GB.
model: cosmos3_super
node_groups:
  - node_names: [dit]
    ranks: 0-7
    cfg_size: 2
    sp_size: 2
    tp_size: 2
  - node_names: [vae_decoder]
    ranks: 0-7
    sp_size: 8
  - node_names: [vae_encoder]
    ranks: [0]
