# What the defaults below 3 bits gain on a model that they weren't chosen on: docs/figures.md.
# Run it in a folder that holds calibration.jsonl.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output: results/second_model
threads: 1
data: {source: calibration.jsonl, sequences: 32, length: 256}
quant: {bits: 2}
gumbel: {steps: 40, batch: 2}
eval: {source: calibration.jsonl, windows: 8, length: 256}
variants:
  default:
  as-at-4-bits: {hessian: {sequential: false}, gptq: {damping: 0.01}, gumbel: {loss: normalized}}
