"""Each figure is a ratio to a baseline that is measured in turn in the same run."""
