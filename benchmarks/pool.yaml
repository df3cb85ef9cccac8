# What the settings that `effort` uses cost in KL: docs/figures.md. Run it beside both text files.
# The counts are those of `effort: standard`. A layer has a 62nd of the weights of an 8B model's,
# so windows of a 64th of the length give it as many tokens for each weight.
model: HuggingFaceTB/SmolLM2-135M
output: results/pool
threads: 1
max_layers: 2
data: {source: calibration.jsonl, sequences: 1024, held_out: 64, length: 32}
quant: {bits: 2}
gumbel: {steps: 640, batch: 16}
eval: {source: wikitext2-test.txt, windows: 256, length: 32, samples: false}
variants:
  shuffle-0: {seed: 0}
  pool-0: {seed: 0, gumbel: {pool: 256}}
  all-0: {seed: 0, gumbel: {pool: 256, state: bfloat16}, activation_type: int8}
  shuffle-1: {seed: 1}
  pool-1: {seed: 1, gumbel: {pool: 256}}
  all-1: {seed: 1, gumbel: {pool: 256, state: bfloat16}, activation_type: int8}
