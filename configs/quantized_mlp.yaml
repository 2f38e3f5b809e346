# Digits, trained with float weights, then evaluated and served with integer ones.
#   ipu-kit train configs/quantized_mlp.yaml
#   ipu-kit infer configs/quantized_mlp.yaml
#   ipu-kit plan configs/quantized_mlp.yaml optimizer=null
model: {factory: "quantized_mlp.py:build"}
data: {builtin: digits}
loss: cross_entropy
optimizer: {name: adamw, lr: 3e-3}
strategy: {micro_batch_size: 32, random_seed: 0}
eval_strategy:
  scopes:
    hidden: {quantize: {bits: 4, group_size: 64}}
    head: {quantize: int8}
train: {epochs: 5}
