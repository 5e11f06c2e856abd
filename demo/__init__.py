"""The scripts behind the demonstration model: its training, and the README's animation."""
