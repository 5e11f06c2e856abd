"""Measuring a family's weights, activations and FLOPs by running its nodes on the meta device.

A throwaway process runs the family's probes (`rank`, `meter`) and fits a `Profile` to them. `MeasuredModel`
caches that, so the HTTP process can plan any mesh and any request without torch.
"""
