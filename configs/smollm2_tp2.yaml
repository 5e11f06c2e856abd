# A real chat model on 2 CPU processes. Downloads 270 MB. Its 9 query heads are split 5 and 4.
model: llama
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
node_groups:
  - node_names: [LLM]
    ranks: [0, 1]
    tp_size: 2
