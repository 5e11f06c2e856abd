"""Dense Llama, Mistral, Qwen2 and Qwen3 checkpoints as the node `LLM`."""
