"""Random streams that depend only on what they are for, never on what ran before."""

import hashlib
import json


def derive_seed(*labels: int | str) -> int:
    """Return a 63-bit seed for labels such as `(seed, layer, "gumbel", step)`."""
    digest = hashlib.sha256(json.dumps(labels).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
