# Below one bit, stage by stage: docs/figures.md. Run it in a folder that holds both text files.
model: HuggingFaceTB/SmolLM2-135M
output: results/littlebit
threads: 1
data: {source: calibration.jsonl, sequences: 32, length: 256}
quant: {method: littlebit, bits: 0.55}
gumbel: {steps: 40, batch: 1}
eval: {source: wikitext2-test.txt, windows: 8}
variants:
  start: {gumbel: {steps: 0}}
  trained:
  distilled: {distill: {steps: 30, batch: 1, validation_steps: 30, activation_checkpointing: false}}
