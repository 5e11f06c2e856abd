"""The guardrail: a safety checker for prompts and frames. Only `checks` and `nvidia` import torch."""
