"""Clients against two replicas on two hosts, while seeded faults and edits of the config strike."""
