# Random weights on 4 CPU processes: the pictures are noise. Needs no download.
model: cosmos3_tiny
device: cpu
max_seq_len: 16384 # a token is about a byte here, and NVIDIA's negative prompt has 12,600
request_defaults:
  size: 128x96
  num_frames: 9
  num_inference_steps: 4
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 4
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
