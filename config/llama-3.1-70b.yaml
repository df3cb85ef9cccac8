# yaml-language-server: $schema=schema.json
# Planned, but not yet run: see docs/models.md. If a block's training is too large for one GPU, set `gpus`.
model: meta-llama/Llama-3.1-70B-Instruct
data: {source: fineweb_edu, sequences: 4096, held_out: 32, length: 4096}
quant: {bits: 2, group_size: 128}
gumbel: {steps: 640, batch: 64, pool: 512}
activation_type: int8
eval: {source: wikitext2, windows: 64, length: 4096}
