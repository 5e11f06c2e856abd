"""Host 0's process, which connects the scheduler, the supervisor and the cluster."""
