# Wan 2.2 TI2V 5B on 1 device.
model: wan
checkpoint: Wan-AI/Wan2.2-TI2V-5B-Diffusers
request_defaults:
  flow_shift: 5  # its makers' value, which the checkpoint's scheduler may not have
node_groups:
  - node_names: [text_encoder, dit, vae_encoder, vae_decoder]
    ranks: [0]
