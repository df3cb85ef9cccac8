# From random weights, through a curriculum of latent thoughts, to a quantized model.
# Run it from the checkout. docs/training.md explains it, and has its accuracies.
model: config/tiny-reasoner
output: results/latent-thoughts
threads: 1
cpu_precision: float32  # such small matmuls gain nothing from bfloat16
train:
  init: random
  data: {graphs: {hops: 3, chains: 3}, length: 40, held_out: 256, test: 1024}
  steps: 1500
  batch: 64
  micro_batch: 64
  rate: 2.0e-3
  activation_checkpointing: false
  curriculum: {stages: 3, steps: 500}
quant: {bits: 2}
data: {sequences: 512, held_out: 32}
eval: {windows: 256, samples: false}
variants:
  latent: {}
  chain-of-thought: {train: {curriculum: {mode: chain_of_thought}}}
  no-latents: {train: {curriculum: {mode: no_latents}}}
  no-steps: {train: {curriculum: {mode: no_steps}}}
