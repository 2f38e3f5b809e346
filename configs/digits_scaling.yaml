# One training run on 1, 4 or 8 IPUs. The global batch stays at 128 rows, so all three learn the same weights.
#
#   ipu-kit train configs/digits_scaling.yaml --config pipelined

single: &single
  model:
    factory: digits_models.py:Mlp
  data:
    builtin: digits
  loss: cross_entropy
  optimizer:
    name: adamw
    lr: 4e-3
    weight_decay: 0.05
    groups:
      - params: ["**.bias", "layers.*.0"]    # biases and LayerNorms
        weight_decay: 0
  schedule: {name: linear, warmup_steps: 10}
  strategy: &strategy
    micro_batch_size: 8
    max_grad_norm: 1.0
    random_seed: 0
  train: &train
    epochs: 15
    global_batch_size: 128
    output_dir: ../runs/digits_single

pipelined:
  <<: *single
  strategy: &pipeline
    <<: *strategy
    enable_pipelining: true
    scopes:
      layers.1: {ipu: 1}
      layers.2: {ipu: 2}
      layers.3: {ipu: 3}
  train: {<<: *train, output_dir: ../runs/digits_pipelined}

replicated:
  <<: *single
  strategy:
    <<: *pipeline
    replicated_graph_count: 2
  train: {<<: *train, output_dir: ../runs/digits_replicated}
