# LoRA on a pretrained language model, with several reviews packed into each row.
model: {hf: distilbert/distilgpt2, lora: {r: 8, lora_alpha: 32}}
data: {train: reviews_train.csv, eval: reviews_eval.csv, text: review, max_length: 32, pack: true}
optimizer: {name: adamw, lr: 2e-3}
strategy: {micro_batch_size: 2, accumulation_factor: 2}
train: {epochs: 3, best: perplexity, output_dir: ../runs/distilgpt2_lora}
