# yaml-language-server: $schema=schema.json
# Planned, but not yet run: see docs/models.md. If a shard's training is too large for your
# GPUs, use more shards.
model: moonshotai/Kimi-K2.5
# Its tokenizer is code that ships with the model. Read that, then add `trust_remote_code: true`.
include: [experts] # the source holds them in int4
experts: {shards: 16}
data:
  source: {open_thoughts: 1, fineweb_edu: 1}
  sequences: 4096
  held_out: 32
  length: 4096
hessian: {sequences: 1024} # an expert sees one token in 48
quant: {bits: 2, group_size: 128}
gumbel: {steps: 640, batch: 64, pool: 512}
activation_type: int8
eval: {source: wikitext2, windows: 32, length: 4096}
