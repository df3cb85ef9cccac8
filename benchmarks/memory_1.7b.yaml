# A short run whose peaks are those of a long one: docs/figures.md. Run it beside both text files.
model: HuggingFaceTB/SmolLM2-1.7B
output: results/memory
threads: 1
max_layers: 2
data: {source: calibration.jsonl, sequences: 4, held_out: 2}
gumbel: {steps: 2}
eval: {source: wikitext2-test.txt, windows: 1, length: 128, samples: false}
