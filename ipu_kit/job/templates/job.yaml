# yaml-language-server: $schema=job.schema.json
#
#   ipu-kit check job.yaml
#   ipu-kit train job.yaml optimizer.lr=0.001    # any key can be set like this
#   ipu-kit infer job.yaml

model:
  factory: model.py:build       # or onnx: model.onnx, or hf: NAME with class: AutoModel...
  args: {width: 16}
data:
  builtin: digits               # or train: train.npz with eval: eval.npz, or factory: data.py:build
loss: cross_entropy
optimizer: {name: adamw, lr: 5e-3}
schedule: {name: cosine, warmup_steps: 10}

strategy:
  micro_batch_size: 16
  accumulation_factor: 4        # training over N pipeline stages needs at least 2N - 1
  enable_pipelining: true
  scopes:
    neck: {ipu: 1}              # from here on, the model runs on the second IPU
  random_seed: 0

train:
  epochs: 5
  output_dir: runs/first
  checkpoint_every: 50
  keep_last: 2
