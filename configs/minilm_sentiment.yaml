# Fine-tunes a pretrained Hugging Face encoder over two IPUs. The model's code is untouched: `scopes` splits it.
# It needs the `hf` extra, and downloads 90 MB.
#
#   ipu-kit train configs/minilm_sentiment.yaml

model:
  hf: &name sentence-transformers/all-MiniLM-L6-v2
  class: AutoModelForSequenceClassification
  args: {num_labels: 2}
data:
  factory: sentiment_data.py:build
  args: {tokenizer: *name, length: 16}
loss: cross_entropy
optimizer:
  name: adamw
  lr: 6e-5
  weight_decay: 0.01
  groups:
    - {params: [classifier], lr: 5e-3}
    - {params: ["**.LayerNorm"], weight_decay: 0}
schedule: {name: linear, warmup_ratio: 0.1}

strategy:
  micro_batch_size: 4
  enable_pipelining: true
  scopes:
    bert.encoder.layer.2: {ipu: 1}
  max_grad_norm: 1.0
  random_seed: 0

train:
  epochs: 6
  global_batch_size: 16
  output_dir: ../runs/minilm_sentiment
