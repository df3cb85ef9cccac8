"""What a run does on the network, as Linux tells it."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path

import psutil

LISTEN = "0A"


def listening_addresses(pid):
    """Return the addresses at which a process and its descendants listen, in their own network."""
    sockets = set()
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(OSError):
                sockets.add(os.fspath(descriptor.readlink()))
    tables = (path.read_text().splitlines()[1:] for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return {
        _address(row[1]) for row in rows if row[3] == LISTEN and f"socket:[{row[9]}]" in sockets
    }


def _address(column):
    stored = bytes.fromhex(column.partition(":")[0])  # in words of four bytes, each reversed
    words = (stored[start : start + 4][::-1] for start in range(0, len(stored), 4))
    address = ipaddress.ip_address(b"".join(words))
    return (
        "127.0.0.1"
        if (getattr(address, "ipv4_mapped", None) or address).is_loopback
        else str(address)
    )


def attempts_to_leave(pid):
    """In a network with only loopback, count how often any other address was asked for."""
    names, counts = (
        line.split() for line in Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2]
    )
    return int(counts[names.index("OutNoRoutes")])
