# yaml-language-server: $schema=schema.json
# The demo. A config states only what differs from the defaults: see docs/config.md.
model: HuggingFaceTB/SmolLM2-135M
output: results/demo
# Many short windows are quicker to generate than a few long ones, and open with more kinds of token.
data: {source: self, sequences: 128, held_out: 8, length: 256}
quant: {bits: 3, group_size: 64}
# Less than the defaults, so that it takes minutes on a CPU.
hessian: {sequences: 64}
gumbel: {steps: 10, batch: 4}
eval: {source: self, windows: 12, length: 128}
