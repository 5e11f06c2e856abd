# Wan 2.1 T2V 14B on 1 device.
model: wan
checkpoint: Wan-AI/Wan2.1-T2V-14B-Diffusers
request_defaults:
  flow_shift: 3  # its makers' value at 480p; at 720p they use 5
node_groups:
  - node_names: [text_encoder, dit, vae_encoder, vae_decoder]
    ranks: [0]
