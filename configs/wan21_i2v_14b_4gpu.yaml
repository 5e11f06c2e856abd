# Wan 2.1 I2V 14B on 4 devices, as `mstar suggest` chooses for devices of 80 GB.
model: wan
checkpoint: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
request_defaults:
  flow_shift: 3  # its makers' value at 480p; at 720p they use 5
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    cfg_size: 2
    sp_size: 2
  - node_names: [vae_decoder]
    ranks: [0, 1, 2, 3]
    sp_size: 4
  - node_names: [text_encoder, vae_encoder]
    ranks: [0]
