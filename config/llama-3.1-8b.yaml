# yaml-language-server: $schema=schema.json
# The GSQ paper's text budget, with gsqflow's recipe. Planned, but not yet run: see docs/models.md.
model: meta-llama/Llama-3.1-8B-Instruct
data: {source: fineweb_edu, sequences: 4096, held_out: 32, length: 4096}
quant: {bits: 2, group_size: 128}
gumbel: {steps: 640, batch: 64, pool: 512}
activation_type: int8
eval: {source: wikitext2, windows: 64, length: 4096}
