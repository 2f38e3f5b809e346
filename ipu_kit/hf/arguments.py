"""The `TrainingArguments` that cannot be honoured on an IPU, and what to use in their place."""

from __future__ import annotations

from typing import Any

from ipu_kit.errors import Problem, raise_problems

_HALF = "Use IpuStrategy(enable_fp16=True), with a loss_scaling."
_RECOMPUTE = "Set `recompute` in the strategy's scopes."
_SPREAD = "Spread the model with the strategy's scopes, and the data with its replicated_graph_count."
_COMPILED = "Leave it out: the model is compiled for the IPU."
_REFUSED = {
    **dict.fromkeys(("fp16", "fp16_full_eval", "bf16", "bf16_full_eval", "tf32"), _HALF),
    **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing"), _RECOMPUTE),
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), _SPREAD),
    **dict.fromkeys(("torch_compile", "use_liger_kernel", "jit_mode_eval", "use_ipex"), _COMPILED),
    "auto_find_batch_size": "Find a micro_batch_size that fits with IpuStrategy.plan.",
    "debug": "Use IpuStrategy.check(verify=True), or enable_floating_point_checks.",
    "predict_with_generate": "Generate with IpuStrategy.build_generator after training.",
}


def check_arguments(args: Any) -> None:
    given = vars(args)
    found = [(f"{name}={given[name]!r}", fix) for name, fix in _REFUSED.items() if given.get(name)]
    if given.get("past_index", -1) >= 0:
        found.append(("past_index", "Keep the state in a buffer that forward writes."))
    if args.world_size > 1:
        found.append((f"A run in {args.world_size} processes", f"Start one process. {_SPREAD}"))
    if args.device.type != "cpu":
        found.append(
            (f"The device {args.device}", "Set use_cpu=True: the host keeps its copy of the model there.")
        )
    raise_problems([Problem("config", f"{what} cannot be honoured on an IPU.", fix) for what, fix in found])
