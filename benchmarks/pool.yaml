# What the settings that `effort` uses cost in KL: docs/figures.md. Run it beside both text files.
# As in config/llama-3.1-8b.yaml, 640 steps make ten epochs, and the pool holds eight batches.
model: HuggingFaceTB/SmolLM2-135M
output: results/pool
threads: 1
max_layers: 2
data: {source: calibration.jsonl, sequences: 256, held_out: 16, length: 48}
quant: {bits: 2}
gumbel: {steps: 640, batch: 4}
eval: {source: wikitext2-test.txt, windows: 64, length: 48, samples: false}
variants:
  shuffle-0: {seed: 0}
  pool-0: {seed: 0, gumbel: {pool: 32}}
  all-0: {seed: 0, gumbel: {pool: 32, state: bfloat16}, activation_type: int8}
  shuffle-1: {seed: 1}
  pool-1: {seed: 1, gumbel: {pool: 32}}
  all-1: {seed: 1, gumbel: {pool: 32, state: bfloat16}, activation_type: int8}
