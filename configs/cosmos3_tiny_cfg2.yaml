# Random weights on 2 CPU processes: the pictures are noise. Needs no download.
model: cosmos3_tiny
device: cpu
request_defaults:
  size: 128x96
  num_frames: 9
  num_inference_steps: 4
node_groups:
  - node_names: [dit]
    ranks: [0, 1]
    cfg_size: 2
  - node_names: [vae_decoder]
    ranks: [0, 1]
    sp_size: 2
  - node_names: [vae_encoder]
    ranks: [0]
