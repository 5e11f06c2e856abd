model: examples.embedder.flow:Embedder
device: cpu
node_groups:
  - {node_names: [encoder], ranks: [0, 1, 2, 3], tp_size: 2, sp_size: 2}
