"""Fail if modules of gsqflow import each other in a circle, late or under TYPE_CHECKING too.

import-linter's `acyclic_siblings` can't stand in: it misses a cycle through an `__init__.py`.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("gsqflow", cache_dir=None)
importers = {module: graph.find_modules_that_directly_import(module) for module in graph.modules}
try:
    TopologicalSorter(importers).prepare()
except CycleError as error:
    sys.exit(f"Import cycle: {' -> '.join(error.args[1])}")
