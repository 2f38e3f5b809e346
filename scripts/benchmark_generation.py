"""Times 128 greedy tokens of distilgpt2 on the emulator, beside transformers' `generate`, in CPU time."""

import statistics
import time

import torch
import transformers

import ipu_kit as ik

PROMPT, NEW, REPEATS = 16, 128, 3


def seconds(generate, ids):
    start = time.process_time()
    tokens = generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, min_new_tokens=NEW)
    return time.process_time() - start, tokens


def main():
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda *_: None)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s), median of {REPEATS}")
    for rows in (1, 8):
        ids = torch.randint(100, 5000, (rows, PROMPT), generator=torch.Generator().manual_seed(0))
        with strategy.build_generator(model, batch_size=rows, max_length=PROMPT + NEW) as generator:
            generator.generate(ids, max_new_tokens=2)
            runs = [[seconds(each.generate, ids) for each in (generator, model)] for _ in range(REPEATS)]
        ours, eager = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        same = torch.equal(runs[0][0][1], runs[0][1][1])
        print(
            f"batch {rows}: emulator {ours:.2f} s, eager {eager:.2f} s, ratio {ours / eager:.2f}, same tokens: {same}"
        )


if __name__ == "__main__":
    main()
