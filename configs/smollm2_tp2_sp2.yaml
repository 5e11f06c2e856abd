# A real chat model on 4 CPU processes. Downloads 270 MB. Its 9 query heads are split 3, 2, 2 and 2.
model: llama
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
node_groups:
  - node_names: [LLM]
    ranks: [0, 1, 2, 3]
    tp_size: 2
    sp_size: 2
