"""NVIDIA's safety checker, behind the framework's `Guardrail`. Only `nvidia` imports torch."""
