# A CNN with BatchNorm and dropout learns handwritten digits, pipelined over two IPUs.
#
#   ipu-kit train configs/digits_pipeline.yaml

model:
  factory: digits_models.py:Cnn
  args: {width: 16, dropout: 0.25}
data:
  builtin: digits
loss: cross_entropy
optimizer: {name: adamw, lr: 5e-3, weight_decay: 0.01}
schedule: {name: cosine, warmup_ratio: 0.1}

strategy:
  micro_batch_size: 8
  accumulation_factor: 8
  enable_pipelining: true
  scopes:
    blocks.2: {ipu: 1}
  random_seed: 0

train:
  epochs: 8
  output_dir: ../runs/digits_pipeline
  checkpoint_every: 50
  keep_last: 2
  eval_every: 44
