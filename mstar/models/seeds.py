"""What a request, or `request_defaults`, may give as a seed."""

LARGEST_SEED = 2**63 - 1


def read_seed(seed: object) -> int | None:
    """Return None where the server is to pick one, for which many clients send -1."""
    if seed in (None, -1, "-1"):
        return None
    if isinstance(seed, str) and seed.isascii() and seed.isdigit() and len(seed) < 20:  # as a form sends it
        seed = int(seed)
    if type(seed) is not int or not 0 <= seed <= LARGEST_SEED:
        raise ValueError(f"seed must be a whole number from 0 to {LARGEST_SEED}, or -1 to have one picked")
    return seed
