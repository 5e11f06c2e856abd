"""One rank, and the template process that ranks fork from. The conductor starts these by name."""
