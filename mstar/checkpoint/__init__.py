"""Finding, fetching, checking and identifying a checkpoint."""
