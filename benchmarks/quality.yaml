# Quality against size: docs/figures.md. Run it in a folder that holds both text files.
model: HuggingFaceTB/SmolLM2-135M
output: results/quality
threads: 1
data: {source: calibration.jsonl, sequences: 128}
hessian: {sequences: 32}
gumbel: {steps: 100, batch: 2}
eval: {source: wikitext2-test.txt, windows: 64}
variants:
  2-bit: {quant: {bits: 2}}
  2-bit-distilled:
    quant: {bits: 2}
    distill: {steps: 60, batch: 2, validation_steps: 30, activation_checkpointing: false}
  target-2.5: {target_bits: 2.5}
  # With `bits: 2`, its 3-bit layers get the same defaults as those of the variant above.
  alternating: {quant: {bits: 2}, include: ["*", {'re:layers\.\d*[13579]\.': 3}]}
  ternary-start: {quant: {bits: ternary}, gumbel: {steps: 0}}
  ternary: {quant: {bits: ternary}}
  1-bit-start: {quant: {bits: 1}, gumbel: {steps: 0}}
  1-bit: {quant: {bits: 1}}
