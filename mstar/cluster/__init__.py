"""Hosts: the template process, launching and killing ranks, and the link between hosts."""
