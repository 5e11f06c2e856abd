# Cosmos3-Nano on 8 devices. Each holds about 29 GB of the transformer in bfloat16.
# The mesh that `mstar suggest cosmos3 --devices 8` chooses for devices of 80 GB.
model: cosmos3
node_groups:
  - node_names: [dit]
    ranks: 0-7
    cfg_size: 2
    sp_size: 4
  - node_names: [vae_decoder]
    ranks: 0-7
    sp_size: 8
  - node_names: [vae_encoder]
    ranks: [0]
