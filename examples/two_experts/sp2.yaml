model: examples.two_experts.model:TwoExperts
checkpoint: /tmp/two_experts
device: cpu
node_groups:
  - {node_names: [dit, vae_decoder], ranks: [0, 1], sp_size: 2}
  - {node_names: [text_encoder, vae_encoder], ranks: [0]}
