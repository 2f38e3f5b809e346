# A residual MLP for handwritten digits, cut automatically over four IPUs.
#
#   ipu-kit plan configs/auto_split.yaml --html plan.html
#   ipu-kit plan configs/auto_split.yaml model.args.width=4096    # too large: what helps?
#   ipu-kit train configs/auto_split.yaml

model:
  factory: digits_models.py:Mlp
  args: {width: 64, depth: 16}
data:
  builtin: digits
loss: cross_entropy
optimizer: {name: adamw, lr: 2e-3}

strategy:
  micro_batch_size: 4
  accumulation_factor: 16
  num_ipus: 4
  auto_split: true
  chunks_per_ipu: 1     # 2 interleaves eight stages over the four IPUs
  enable_pipelining: true
  scopes:
    layers.*: {recompute: true}
  random_seed: 0

train:
  epochs: 3
  output_dir: ../runs/auto_split
