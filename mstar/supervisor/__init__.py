"""Failure domains: starting and watching their ranks, diagnosing faults, restarting, and health."""
