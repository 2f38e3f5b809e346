# Fine-tunes a pretrained encoder from a CSV file, over two IPUs. Its reviews are model-written and model-labelled.
model: {hf: sentence-transformers/all-MiniLM-L6-v2}
data: {train: reviews_train.csv, eval: reviews_eval.csv, text: review, label: sentiment}
optimizer: {name: adamw, lr: 6e-5, groups: [{params: [classifier], lr: 5e-3}]}
strategy: {micro_batch_size: 4, enable_pipelining: true, scopes: {bert.encoder.layer.2: {ipu: 1}}, max_grad_norm: 1}
train:
  epochs: 20
  global_batch_size: 16
  best: f1
  patience: 2
  report_to: [tensorboard]
  output_dir: ../runs/minilm_sentiment
