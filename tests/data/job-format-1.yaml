# A job in format 1, which every later release must load. Never edit it.
format_version: 1
model: {factory: "ipu_kit.job.templates.model:build", args: {width: 4}}
data: {builtin: digits, shuffle: true, workers: 0}
loss: cross_entropy
optimizer:
  name: adamw
  lr: 1e-3
  groups: [{params: ["**.bias"], weight_decay: 0}]
schedule: {name: cosine, warmup_steps: 2, final_factor: 0.1}
strategy:
  micro_batch_size: 8
  enable_pipelining: true
  max_grad_norm: 1.0
  scopes: {"3": {ipu: 1}}
eval_strategy: {micro_batch_size: 16}
train: {steps: 4, global_batch_size: 64, output_dir: runs/a, checkpoint_every: 2, keep_last: 1, eval_every: 2}
