"""Making process groups: the rendezvous, group creation, verification, and errors in place of hangs."""
