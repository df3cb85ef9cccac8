"""Importing torch and transformers, which takes a third less time without garbage collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_imports() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        # Later collections would walk all the imports again, and in a fork copy their pages.
        gc.freeze()
        gc.enable()
