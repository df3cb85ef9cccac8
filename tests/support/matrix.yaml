# Configs that hold the code to a release. inputs.tar.gz has the files that they name.
# benchmarks/same_bytes.py runs them. Add an entry for a new feature.
#
# When a default changes, state its old value in the entries that it bears on, so that they must
# still match. Where no key can, name the entry under `differs`.

# Under each config of `run`, merged one level deep.
small:
  model: llama
  device: cpu
  threads: 1
  data: {source: calibration.jsonl, sequences: 6, held_out: 2, length: 16}
  gumbel: {steps: 4}
  eval: {source: evaluation.txt, windows: 2, length: 16}

run:
  3-bit:
    export: [hf, dense]
    eval: {every: 1, answers: answers.jsonl, answer_tokens: 4, prompts: [abc]}
    validation_steps: 2
    keep_activations: all
  2-bit: {quant: {bits: 2}, seed: 1, max_layers: 2}
  ternary: {quant: {bits: ternary, group_size: row}, start_layer: 1}
  1-bit: {quant: {bits: 1, group_size: 32}, max_layers: 2}
  4-bit-rtn-parallel:
    quant: {bits: 4, scales: positive}
    init: rtn
    schedule: parallel
    max_activation_sets: 2
  random-one-stream:
    init: random
    streams: 1
    max_layers: 2
    gumbel: {steps: null, epochs: 2, decay: linear}
  optimizer:
    max_layers: 2
    gumbel: {batch: 4, noise_batch: 2, state: bfloat16, clip: 0.01, warmup: 2, logit_rate: 0.002}
  bfloat16: {cpu_precision: bfloat16, max_layers: 2}
  overrides:
    layers:
      0: {quant: {bits: 4}, gptq: {order: column}, hessian: {sequential: true}}
      1: {gumbel: {steps: 6, loss: plain}, keep_later: true}
      2: {gumbel: {steps: 0}}
  patterns:
    include: [mlp, {pattern: "re:[ov]_proj", bits: 4, group_size: 32}]
    exclude: [layers.0.mlp.down_proj, layers.1]
  paper: {recipe: paper, max_layers: 2, gumbel: {hessian_steps: 5}}
  paper-ternary: {recipe: paper, quant: {bits: ternary}, max_layers: 1, gumbel: {hessian_steps: 5}}
  staged: {phases: staged, quant: {bits: 2}, max_layers: 2}
  # A few steps seldom beat GPTQ, whose codes are then kept. From these starts they do.
  paper-from-random:
    recipe: paper
    init: random
    quant: {bits: ternary}
    gumbel: {hessian_steps: 5, logit_rate: 0.01, scale_rate: 0.002}
    max_layers: 1
  1-bit-from-random: {init: random, quant: {bits: 1}, max_layers: 1}
  q2_k-from-random:
    model: wide
    init: random
    quant: {format: q2_k}
    include: [k_proj, o_proj]
    max_layers: 1
  distill-from-random:
    init: random
    gumbel: {steps: 0}
    max_layers: 1
    distill: {steps: 4, batch: 2, rate: 0.001}
  self-text:
    data: {source: self}
    eval: {source: self}
    max_layers: 1
  mixture:
    data:
      source:
        - {source: calibration.jsonl, weight: 2}
        - {source: chats.jsonl}
        - {source: tickets.csv, text_field: answer}
    max_layers: 1
  conversations: {data: {source: chats.jsonl, sequences: 3}, eval: {source: chats.jsonl}, max_layers: 1}
  effort: {effort: quick, eval: {replies: 0}, gumbel: {batch: 2}, max_layers: 2}
  task: {eval: {tasks: [pick.yaml], limit: 3}, max_layers: 1}
  side-inputs: {model: gemma4, quant: {group_size: 32}}

  experts: {model: qwen3_moe, quant: {group_size: 32}, experts: {shards: 2}, export: [hf, dense]}
  experts-only: {model: qwen3_moe, quant: {bits: 2, group_size: 32}, include: [experts]}
  experts-own-bits:
    model: deepseek_v3
    quant: {group_size: 32}
    include: {"*": 4, experts: 2}
    experts: {shards: 3}
  experts-paper:
    model: qwen3_moe
    recipe: paper
    quant: {group_size: 32}
    gumbel: {hessian_steps: 5}
    max_layers: 1

  target-bits: {target_bits: 2.6, max_layers: 2}
  target-bits-experts: {model: qwen3_moe, quant: {group_size: 32}, target_bits: 3.2}
  allocation-file: {allocation: allocation.yaml, max_layers: 2}
  target-size-gguf: {model: wide, target_size: 210kB}
  target-size-hf: {model: untied, quant: {group_size: 32}, target_size: 52kB, export: hf}

  # The inputs of o_proj and down_proj are 64 wide here, so those fall back to Q4_0.
  # The release left the embedding and the head in 16 bits, unless the config said otherwise.
  q2_k: {model: wide, quant: {format: q2_k}, head: bf16}
  q3_k:
    model: wide
    quant: {format: q3_k}
    head: bf16
    formats: {0: {mlp.up_proj: q2_k}}
    max_layers: 1
  iq2_xs: {model: wide, quant: {format: iq2_xs}, head: bf16, max_layers: 1}
  mix: {model: wide, quant: {format: q3_k_m}}
  paper-q2_k:
    model: wide
    recipe: paper
    quant: {format: q2_k}
    head: bf16
    gptq: {scale_search: fitted}  # which the release's recipe didn't choose
    gumbel: {hessian_steps: 5}
    max_layers: 1
  type-in-one-layer:
    model: wide
    layers:
      # What the release gave every layer, once one of them had a GGUF type.
      0:
        gptq: {shrinkage: 0.4, scale_search: fitted}
        gumbel: {loss: robust, kappa: [2000, 4000], logit_rate: 0.0003, scale_rate: 0.001}
      1: {quant: {format: q4_k}}
  embedding-and-head:
    model: untied
    quant: {format: q4_0}
    embedding: iq4_nl
    head: q8_0
  hf-head: {model: untied, quant: {group_size: 32}, head: 4}
  converter-base:
    model: untied
    quant: {format: q4_0}
    embedding: q5_0
    head: q8_0
    gguf: {base: untied-BF16.gguf}
  gguf:
    model: wide
    export: [hf, gguf]
    gguf: {avoid: [q2_0]}
    quant: {group_size: row}
    include: {q_proj: 1, k_proj: ternary, v_proj: 2, o_proj: 2, mlp: 3, down_proj: 4}
    max_layers: 1
  gguf-avoid:
    model: wide
    export: [gguf]
    quant: {bits: 2, group_size: row, scale_type: float16}
    gguf: {avoid: [q2_0]}
    max_layers: 1
  refine: {model: wide, init: {gguf: wide-Q2_K.gguf}, exclude: [layers.0.mlp.up_proj], eval: {every: 1}}

  littlebit: {quant: {method: littlebit, bits: 0.8}, max_layers: 2, export: [hf, dense]}
  littlebit-distill:
    quant: {method: littlebit, bits: 0.8, residual: false, kv_factor: 2, sign_gradient: straight}
    max_layers: 2
    distill: {steps: 4, batch: 2, train: codes, validation_steps: 2}

  distill-scales:
    quant: {bits: 2}
    max_layers: 2
    distill: {steps: 5, batch: 4, micro_batch: 2, validation_steps: 2}
  distill-codes-cached:
    max_layers: 2
    distill:
      steps: 5
      batch: 2
      train: codes
      teacher: cached
      losses: {kl: 1, hidden: 0.5}
      decay: wsd
      validation_steps: 1
  distill-own-text:
    model: qwen3_moe
    quant: {bits: 2, group_size: 32}
    max_layers: 1
    distill:
      steps: 4
      batch: 2
      data: {source: tickets.csv, text_field: answer}
      losses: {next_token: 0.1}
      decay: cosine_restarts
      validation_steps: 1
  distill-q2_k:
    model: wide
    quant: {format: q2_k}
    head: q4_k
    max_layers: 1
    distill: {steps: 4, batch: 2, train: codes, validation_steps: 2}

  train:
    max_layers: 1
    train:
      steps: 4
      batch: 2
      validation_steps: 2
      data: {source: calibration.jsonl, length: 16, held_out: 2, test: 2}

  sweep:
    max_layers: 2
    variants:
      three: {}
      two: {quant: {bits: 2}}
      later: {layers: {1: {quant: {bits: 4}}}}

# The entries whose weights aren't the release's, and why.
differs:
  target-bits: &measured target_bits now chooses by the costs that `measure` finds, not by probes
  target-bits-experts: *measured
  experts-paper: &barred config.json now keeps stock transformers from misreading the folder
  distill-own-text: *barred
  littlebit: *barred
  littlebit-distill: *barred
  converter-base: the header has the model's chat settings
  train: the fine-tune is rounded without bias
  3-bit: &factored GPTQ factors a Hessian in float32, which tips near ties
  2-bit: *factored
  ternary: *factored
  1-bit: *factored
  optimizer: *factored
  bfloat16: *factored
  overrides: *factored
  patterns: *factored
  paper: *factored
  paper-ternary: *factored
  staged: *factored
  self-text: *factored
  mixture: *factored
  conversations: *factored
  effort: *factored
  task: *factored
  side-inputs: *factored
  experts: *factored
  experts-only: *factored
  experts-own-bits: *factored
  allocation-file: *factored
  target-size-gguf: *factored
  target-size-hf: *factored
  q2_k: *factored
  q3_k: *factored
  iq2_xs: *factored
  mix: *factored
  paper-q2_k: *factored
  type-in-one-layer: *factored
  embedding-and-head: *factored
  hf-head: *factored
  gguf: *factored
  gguf-avoid: *factored
  refine: *factored
  distill-scales: *factored
  distill-codes-cached: *factored
  distill-q2_k: *factored
  sweep: *factored
  4-bit-rtn-parallel: &weighted the loss weighs tokens by what they do to the whole model
  random-one-stream: *weighted
  1-bit-from-random: *weighted
  q2_k-from-random: *weighted
