# What training adds in GGUF's types. versus_stock.py writes the model, given results/stock as its folder.
model: results/stock/widened-model
output: results/training-gain
threads: 1
cpu_precision: bfloat16
data: {source: calibration.jsonl, sequences: 64, length: 256}
eval: {source: calibration.jsonl, windows: 16, length: 256, prompts: [The]}
max_layers: 4
head: bf16 # which is also the embedding
variants:
  iq2_xs-untrained: {quant: {format: iq2_xs}, gumbel: {steps: 0}}
  iq2_xs: {quant: {format: iq2_xs}}
