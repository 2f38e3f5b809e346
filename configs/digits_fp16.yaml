# The CNN of digits_pipeline.yaml in fp16, with loss scaling and stochastic rounding. It is evaluated on one IPU.
#
#   ipu-kit train configs/digits_fp16.yaml

model:
  factory: digits_models.py:Cnn
data:
  builtin: digits
loss: cross_entropy
optimizer: {name: adamw, lr: 5e-3, eps: 1e-6}
schedule: {name: cosine, warmup_ratio: 0.1}

strategy:
  micro_batch_size: 16
  accumulation_factor: 4
  enable_pipelining: true
  scopes:
    blocks.2: {ipu: 1}
  enable_fp16: true
  enable_stochastic_rounding: true
  loss_scaling: 128
  random_seed: 0

eval_strategy:
  micro_batch_size: 60
  accumulation_factor: 1
  enable_pipelining: false
  scopes: {}
  enable_stochastic_rounding: false

train:
  epochs: 8
  output_dir: ../runs/digits_fp16
