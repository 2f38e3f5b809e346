# A language model whose vocabulary and feed-forward block are each cut over four IPUs.
#   ipu-kit plan configs/sharded_lm.yaml
#   ipu-kit train configs/sharded_lm.yaml
model: {factory: "sharded_lm.py:LanguageModel", args: {width: 32}}
data: {factory: "sharded_lm.py:text"}
loss: cross_entropy
optimizer: {name: adamw, lr: 1e-2}
strategy:
  micro_batch_size: 32
  random_seed: 0
  mesh: [4]
  scopes:
    embed: {shard: {weight: [0, -1]}}        # by vocabulary; the tied head follows
    block.gate: {shard: {weight: [0, -1]}}   # by outputs, as are its bias and block.up
    block.down: {shard: {weight: [-1, 0]}}   # by inputs, so the block ends in one sum
train: {epochs: 3}
