"""Bringing the files of earlier releases up to date, as they are read."""
