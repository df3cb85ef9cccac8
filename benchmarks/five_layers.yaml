# The first five layers of granite-4.0-350m, which make its attention sink. The target is a KL of
# at most 0.20 for each seed. The last variant shows what training adds.
model: ibm-granite/granite-4.0-350m
output: results/five-layers
threads: 1
quant: {format: iq2_s}
embedding: bf16
export: [dense]
max_layers: 5
data: {source: calibration.jsonl, sequences: 32, length: 256}
gumbel: {steps: 30}
eval: {source: wikitext2-test.txt, windows: 8, length: 256, samples: false}
variants:
  seed-0: {seed: 0}
  seed-1: {seed: 1}
  seed-2: {seed: 2}
  untrained: {gumbel: {steps: 0}}
