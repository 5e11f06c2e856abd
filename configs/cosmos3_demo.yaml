# A demonstration on 4 CPU processes, which knows a few words. It ships with mstar, and is the default.
model: cosmos3_demo
device: cpu
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 2
    sp_size: 2
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
