# yaml-language-server: $schema=schema.json
# Planned, but not yet run: see docs/models.md.
model: Qwen/Qwen3-30B-A3B
include: [experts] # 95% of the weights
experts: {shards: 4}
data:
  source: {open_thoughts: 1, fineweb_edu: 1} # a reasoning model should meet reasoning
  sequences: 4096
  held_out: 32
  length: 4096
hessian: {sequences: 512} # an expert sees one token in 16
quant: {bits: 2, group_size: 128}
gumbel: {steps: 640, batch: 64, pool: 512}
activation_type: int8
eval: {source: wikitext2, windows: 64, length: 4096}
