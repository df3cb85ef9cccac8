"""The most that an hf export spends on the headers of its weight files. Free of torch."""

ENTRY_BYTES = 128  # of a tensor, besides its key
OPENING_BYTES = 64 * ENTRY_BYTES  # of all files


def entry_bytes(key: str) -> int:
    return len(key) + ENTRY_BYTES


def packed_entry_bytes(key: str) -> int:
    """Return the most that a packed matrix takes, besides its codes and scales."""
    return 3 * entry_bytes(key) + 16
