# Digits through a mixture of four experts, two on each IPU.
#   ipu-kit plan configs/experts.yaml
#   ipu-kit train configs/experts.yaml
model: {factory: "experts.py:Classifier", args: {experts: 4, top_k: 2, ipus: 2}}
data: {builtin: digits}
loss: {factory: "experts.py:balanced_loss", args: {weight: 0.01}}
optimizer: {name: adamw, lr: 1e-2}
strategy: {micro_batch_size: 32, random_seed: 0}
train: {epochs: 3}
