"""`python -m mstar`."""

from mstar.cli import main

main()
