# yaml-language-server: $schema=schema.json
# The demo. A config states only what differs from the defaults: see docs/config.md.
model: HuggingFaceTB/SmolLM2-135M
output: results/demo
data: {source: self, sequences: 64, length: 512}
quant: {bits: 3, group_size: 64}
gumbel: {steps: 40, batch: 2}
eval: {source: self, windows: 16, length: 512}
