# A real chat model as two replicas of TP 2, on 4 CPU processes. Either serves while the other restarts.
model: llama
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
node_groups:
  - node_names: [LLM]
    ranks: [0, 1, 2, 3]
    tp_size: 2
