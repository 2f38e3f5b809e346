# A pretrained language model over two IPUs: ipu-kit generate configs/distilgpt2_text.yaml --prompt "Once"
model: {hf: distilbert/distilgpt2}
generate:
  max_length: 128
  defaults: {max_new_tokens: 40, do_sample: true, top_p: 0.9}
strategy:
  enable_fp16: true
  scopes:
    transformer.h.3: {ipu: 1}
    lm_head: {ipu: 0} # beside the table that it shares
