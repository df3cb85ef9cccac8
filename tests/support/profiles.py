"""Smaller portions, so that tiny tensors are split as large ones are."""

from dataclasses import replace

from gsqflow.portions import PROFILES


def change_cpu_profile(monkeypatch, **changes):
    monkeypatch.setitem(PROFILES, "cpu", replace(PROFILES["cpu"], **changes))
