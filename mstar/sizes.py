"""Sizes of memory, as people read them."""


def name_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if abs(count) >= 1e9 else f"{count / 1e6:.1f} MB"


def name_both(needed: int, available: int) -> tuple[str, str]:
    """With as many digits as it takes to tell them apart."""
    names = name_bytes(needed), name_bytes(available)
    if names[0] != names[1]:
        return names
    unit, name = (10**6, "MB") if abs(needed - available) >= 10**6 else (1, "bytes")
    return f"{needed // unit:,} {name}", f"{available // unit:,} {name}"
