# Wan 2.2 TI2V 5B on 8 devices, as `mstar suggest` chooses for devices of 80 GB.
model: wan
checkpoint: Wan-AI/Wan2.2-TI2V-5B-Diffusers
request_defaults:
  flow_shift: 5  # its makers' value, which the checkpoint's scheduler may not have
node_groups:
  - node_names: [dit]
    ranks: 0-7
    cfg_size: 2
    sp_size: 4
  - node_names: [vae_decoder]
    ranks: 0-7
    sp_size: 8
  - node_names: [text_encoder, vae_encoder]
    ranks: [0]
