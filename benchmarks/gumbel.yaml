# What Gumbel training adds to GPTQ's start at 2 bits. The target is a KL that is 15% lower.
model: HuggingFaceTB/SmolLM2-135M
output: results/gumbel
threads: 1
quant: {bits: 2}
export: [dense]
data: {source: calibration.jsonl, sequences: 512, length: 256}
eval: {source: wikitext2-test.txt, windows: 16, samples: false}
variants:
  start: {gumbel: {steps: 0}}
  trained: {gumbel: {steps: 400}}
