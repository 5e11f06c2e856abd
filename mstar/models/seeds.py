"""What a request, or `request_defaults`, may give as a seed."""

LARGEST_SEED = 2**63 - 1


def read_seed(seed: object) -> int:
    if isinstance(seed, str) and seed.isascii() and seed.isdigit() and len(seed) < 20:  # as a form sends it
        seed = int(seed)
    if type(seed) is not int or not 0 <= seed <= LARGEST_SEED:
        raise ValueError(f"seed must be a whole number from 0 to {LARGEST_SEED}")
    return seed
