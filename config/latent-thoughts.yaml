# From random weights, through a curriculum of latent thoughts, to a quantized model.
# Run it from the checkout. docs/training.md explains it, and has its accuracies.
model: config/tiny-reasoner
output: results/latent-thoughts
threads: 1
cpu_precision: float32
train:
  init: random
  data: {graphs: {hops: 3, chains: 3}, length: 40, sequences: 100000, held_out: 256, test: 1024}
  steps: 800
  batch: 32
  micro_batch: 32
  rate: 3.0e-3
  decay: wsd
  activation_checkpointing: false
  curriculum: {stages: 3}
quant: {bits: 2}
data: {sequences: 512, held_out: 32}
eval: {windows: 256, samples: false}
variants:
  latent: {}
  chain-of-thought: {train: {curriculum: {mode: chain_of_thought}}}
  no-latents: {train: {curriculum: {mode: no_latents}}}
  no-steps: {train: {curriculum: {mode: no_steps}}}
