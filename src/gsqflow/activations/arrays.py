"""The names of the zarr arrays within a set of activations. Free of torch."""

ORIGINAL, QUANTIZED, TARGETS = "original.zarr", "quantized.zarr", "targets.zarr"
LINEAR_TARGETS = "linear_targets.zarr"  # of a block whose routed experts put out nothing
ATTENTION_TARGETS = "attention_targets.zarr"  # of one whose whole MLP puts out nothing
SOLVED = "solved.zarr"  # the quantized stream behind the layer's GPTQ result
SIDE = "side"  # within an array: the further arrays that go with it
