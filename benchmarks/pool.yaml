# What the settings that `effort` uses cost in KL: docs/figures.md. Run it beside both text files.
# As in config/llama-3.1-8b.yaml, there are ten epochs, and the pool holds an eighth of the windows.
model: HuggingFaceTB/SmolLM2-135M
output: results/pool
threads: 1
max_layers: 4
data: {source: calibration.jsonl, sequences: 64, length: 128}
quant: {bits: 2}
hessian: {sequences: 32}
gumbel: {steps: 160, batch: 4}
eval: {source: wikitext2-test.txt, windows: 12, samples: false}
variants:
  shuffle-0: {seed: 0}
  pool-0: {seed: 0, gumbel: {pool: 8}}
  all-0: {seed: 0, gumbel: {pool: 8, state: bfloat16}, activation_type: int8}
  shuffle-1: {seed: 1}
  pool-1: {seed: 1, gumbel: {pool: 8}}
  all-1: {seed: 1, gumbel: {pool: 8, state: bfloat16}, activation_type: int8}
  shuffle-2: {seed: 2}
  pool-2: {seed: 2, gumbel: {pool: 8}}
  all-2: {seed: 2, gumbel: {pool: 8, state: bfloat16}, activation_type: int8}
