# The paper's recipe on two layers: docs/figures.md. Run it in a folder that holds calibration.jsonl.
model: HuggingFaceTB/SmolLM2-135M
output: results/paper
threads: 1
recipe: paper
max_layers: 2
data: {source: calibration.jsonl, sequences: 64}
quant: {bits: 2}
gptq: {damping: 0.1}
gumbel: {steps: 160, batch: 2, logit_rate: 2e-4, scale_rate: 1e-4}
eval: {source: calibration.jsonl, windows: 2}
