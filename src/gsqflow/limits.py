"""The most that an input may hold. Each is far above real use, and docs/config.md states it."""

NESTING = 64  # levels, in YAML and JSON
YAML_CHARACTERS = 1_000_000
YAML_VALUES = 100_000  # with each alias counted as all that it stands for
RECORD_CHARACTERS = 50_000_000  # of one line, row or JSON value, which is held in memory whole
COUNT = 10**9  # any number in a config but the seed and a size
BYTES = 10**15
STEPS = 10**7
BATCH = 100_000
PROCESSES = 4096  # threads, and GPUs
VARIANTS = 1000
LAYERS, EXPERTS = 4096, 100_000  # of a model
PATTERN_CHARACTERS = 10_000
PATTERN_REPEATS = 10_000  # the product of a regular expression's counts in braces
PATTERN_SECONDS = 1
