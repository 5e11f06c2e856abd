# Downloads 270 MB. SmolLM2 has 3 key-value heads, and transformers' plan needs tp_size to divide them.
model: examples.tp_plan.flow:Completer
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
node_groups:
  - {node_names: [LLM], ranks: [0, 1, 2], tp_size: 3}
