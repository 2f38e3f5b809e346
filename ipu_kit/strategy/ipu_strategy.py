"""IpuStrategy: the options of one deployment, and the way into building it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ipu_kit.config.types import plain
from ipu_kit.config.validation import reported, shown
from ipu_kit.errors import ConfigError, Problem, near_matches, warn
from ipu_kit.strategy import popart_types, strategy_files
from ipu_kit.strategy.optimum import Translation
from ipu_kit.strategy.optimum_schema import read_config
from ipu_kit.strategy.options import MAPPING_OPTIONS, StrategyOptions
from ipu_kit.strategy.paddle_aliases import ALIASES, as_paddle_value
from ipu_kit.strategy.session_options import session_option_values

if TYPE_CHECKING:
    from ipu_kit.generation import Generator
    from ipu_kit.plan import Plan
    from ipu_kit.prepare.request import AnyOptimizer, Inputs, Loss, Model
    from ipu_kit.session.session import Session


class _UnknownOption(ConfigError, AttributeError):
    """Also an AttributeError, for the sake of `hasattr`, `copy` and `pickle`."""


class IpuStrategy:
    """How a model is batched, placed, compiled and run. docs/strategy.md lists the options.

    Each option is a keyword and an attribute, checked when it is set. Rules between options are checked by
    `check` and `build`.
    """

    _given: dict[str, Any]

    if (
        TYPE_CHECKING
    ):  # For editors and type checkers. `StrategyOptions` defines them, and Paddle's aliases too.
        micro_batch_size: int | None
        accumulation_factor: int
        replicated_graph_count: int
        batches_per_step: int
        loss_normalization: Literal["micro_batch", "update"]
        gradient_reduction: Literal["mean", "sum"]
        keep_module_modes: bool
        is_training: bool | None
        num_ipus: int | None
        enable_pipelining: bool
        enable_manual_shard: bool | None
        scopes: dict[str, Any]
        layer_counts: dict[str, int]
        auto_split: bool
        chunks_per_ipu: int
        mesh: list[int] | None
        enable_fp16: bool
        enable_half_partial: bool
        enable_stochastic_rounding: bool
        enable_floating_point_checks: bool
        loss_scaling: float | Literal["auto"]
        variable_loss_scaling: bool
        value_guards: bool
        random_seed: int | None
        available_memory_proportion: float | list[float] | None
        auto_recomputation: str | None
        optimizer_state_offchip: bool
        replicated_tensor_sharding: bool
        accum_type: str | None
        accl1_type: str | None
        accl2_type: str | None
        accl3_type: str | None
        max_weight_norm: float | None
        use_no_bias_optimizer: bool
        max_grad_norm: float | None
        device: Literal["auto", "ipu", "ipu_model", "emulator", "offline"]
        target: Literal["gc200", "bow", "c600"]
        runtime: Literal["popart", "poptorch"]
        attach_timeout: float
        compile_timeout: float | None
        compile_stall_warning: float
        cache_path: str | None
        profile_dir: str | None
        dump_dir: str | None
        compilation_progress_logger: Callable[[int, int], Any] | None
        popart_options: dict[str, Any]
        patterns: dict[str, bool]
        custom_ops: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        vars(self)["_given"] = {}
        self._update(options)

    def _update(self, changes: Mapping[str, Any]) -> None:
        with reported(StrategyOptions):
            checked = StrategyOptions.model_validate(changes).explicit()
        for name, value in checked.items():
            if value is None:
                self._given.pop(name, None)
            else:
                self._given[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in StrategyOptions.model_fields:
            hint = StrategyOptions.KEY_HINTS.get(name)
            advice = f" Note that {hint}." if hint else near_matches(name, dir(self))
            raise _UnknownOption(f"IpuStrategy has no option {name!r}.{advice}")
        if name in MAPPING_OPTIONS or (name in ALIASES and ALIASES[name]["type"] == "dict"):
            return self._given.setdefault(name, {})  # kept, so that edits in place count
        if name in self._given:
            return self._given[name]
        return self._unset_alias(name) if name in ALIASES else StrategyOptions.model_fields[name].default

    def _unset_alias(self, name: str) -> Any:
        """What PopART will be given for an alias, as far as that is known without a model."""
        path = popart_types.canonical(ALIASES[name]["popart"])
        several_ipus = (self.num_ipus or 0) > self.replicated_graph_count or self.enable_pipelining
        values = session_option_values(
            self, training=True, ipus_per_replica=2 if several_ipus else 1, pipelined=self.enable_pipelining
        )
        values["enableEngineCaching"] = self.cache_path is not None
        value = as_paddle_value(values.get(path, popart_types.default_of(path)))
        return tuple(value) if isinstance(value, list) else value  # an append to it would be lost

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        self._given.pop(name, None)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *StrategyOptions.model_fields})

    def __repr__(self) -> str:
        return f"IpuStrategy({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def __eq__(self, other: object) -> bool:
        return self._compared() == other._compared() if isinstance(other, IpuStrategy) else NotImplemented

    def _compared(self) -> dict[str, Any]:
        fields = StrategyOptions.model_fields
        changed = {name: value for name, value in self.to_dict().items() if value != fields[name].default}
        changed.pop("layer_counts", None)  # It describes the model, which an equal strategy need not know.
        return {**changed, "scopes": list(self.scopes.items())}  # the later pattern wins, so order counts

    def __copy__(self) -> IpuStrategy:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> IpuStrategy:
        return self.copy()  # shares callbacks: a copy of one would report to nobody

    def copy(self, **changes: Any) -> IpuStrategy:
        """An independent strategy with some options changed."""
        return type(self)(**{**self.to_dict(), **changes})

    def to_dict(self) -> dict[str, Any]:
        """The options that were set. `IpuStrategy(**strategy.to_dict())` equals `strategy`."""
        return {name: plain(value) for name, value in self._given.items() if value != {}}

    # Paddle's methods. An omitted argument changes nothing.

    def set_graph_config(
        self,
        num_ipus: int | None = None,
        is_training: bool | None = None,
        micro_batch_size: int | None = None,
        enable_manual_shard: bool | None = None,
    ) -> None:
        self._update_given(
            num_ipus=num_ipus,
            is_training=is_training,
            micro_batch_size=micro_batch_size,
            enable_manual_shard=enable_manual_shard,
        )

    def set_pipelining_config(
        self,
        enable_pipelining: bool | None = None,
        batches_per_step: int | None = None,
        enable_gradient_accumulation: bool | None = None,
        accumulation_factor: int | None = None,
    ) -> None:
        self._update_given(
            enable_pipelining=enable_pipelining,
            batches_per_step=batches_per_step,
            enable_gradient_accumulation=enable_gradient_accumulation,
            accumulation_factor=accumulation_factor,
        )

    def set_precision_config(self, enable_fp16: bool | None = None) -> None:
        self._update_given(enable_fp16=enable_fp16)

    def _update_given(self, **arguments: Any) -> None:
        self._update({name: value for name, value in arguments.items() if value is not None})

    def set_options(self, options: Mapping[str, Any]) -> None:
        """Set several options, or none if any is wrong. As in Paddle, PopART's dict options gain keys."""
        if not isinstance(options, Mapping):
            raise ConfigError(f"set_options takes a dict of option names and values, got {shown(options)}.")
        merged = dict(options)
        for name in ALIASES.keys() & self._given.keys() - {"accumulate_outer_fragment"}:
            if isinstance(options.get(name), Mapping) and isinstance(self._given[name], dict):
                merged[name] = {**self._given[name], **options[name]}
        self._update(merged)

    def get_option(self, option: str) -> Any:
        """An option's value. As in Paddle, `auto_recomputation` comes back as an integer."""
        if not isinstance(option, str):
            raise ConfigError(f"get_option takes an option's name, got {shown(option)}.")
        value = self.__getattr__(option)
        if option == "auto_recomputation":
            return as_paddle_value(f"RecomputationType.{value or 'NoRecompute'}")
        return list(value) if isinstance(value, tuple) else value

    def enable_pattern(self, pattern: str) -> None:
        self._add_entry("patterns", pattern, True)

    def disable_pattern(self, pattern: str) -> None:
        self._add_entry("patterns", pattern, False)

    def add_custom_op(
        self,
        paddle_op: str,
        popart_op: str | None = None,
        domain: str = "custom.ops",
        version: int = 1,
        *,
        library: str | os.PathLike[str] | None = None,
        function: Any = None,
    ) -> None:
        """Run the model's operator `paddle_op` as PopART's `domain::popart_op`.

        `library` is the shared object that the SDK loads, and `function` the torch function that the
        emulator runs in its place.
        """
        op = {"popart_op": popart_op, "domain": domain, "version": version}
        self._add_entry("custom_ops", paddle_op, {**op, "library": library, "function": function})

    def _add_entry(self, option: str, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"{option}: a name must be text, got {shown(name)}.")
        self._update({option: {**getattr(self, option), name: value}})

    # Files and other frameworks.

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], config: str | None = None) -> IpuStrategy:
        """Read a file of options, or a job's `strategy` section. `config` picks one of several by name."""
        return cls(**strategy_files.read_options(path, config))

    def to_yaml(self, path: str | os.PathLike[str] | None = None) -> str:
        """The options that were set, as YAML, which is also written to `path` if one is given."""
        return strategy_files.write_options(self.copy().to_dict(), path)

    @classmethod
    def from_optimum(
        cls,
        source: str | os.PathLike[str] | Mapping[str, Any],
        *,
        training: bool = True,
        pod_type: str | None = None,
        layers: str | None = None,
        num_layers: int | None = None,
        embedding: str | None = None,
        projection: str | None = None,
        **options: Any,
    ) -> IpuStrategy:
        """Read optimum-graphcore's `ipu_config.json`, from a file, its folder or a dict.

        `layers`, `embedding` and `projection` are the scopes that the file speaks of; the defaults suit
        Hugging Face models. `options` are set on top. One warning names each key that cannot be honoured.
        """
        config = read_config(source, pod_type, cls(**options).num_ipus)
        translation = Translation(config, training, layers, plain(num_layers), embedding, projection)
        strategy = cls(**translation.options)
        for pattern, settings in cls(**options).scopes.items():
            strategy.scopes.setdefault(pattern, {}).update(settings)
        strategy.set_options({**options, "scopes": strategy.scopes})
        if translation.not_honoured:
            notes = "".join(f"\n- {key}: {reason}." for key, reason in translation.not_honoured.items())
            warn(f"These IPUConfig keys are not honoured as written:{notes}")
        return strategy

    def to_poptorch(self, training: bool = True) -> Any:
        """The strategy as `poptorch.Options`."""
        from ipu_kit.runtime.build import to_poptorch

        return to_poptorch(self.copy(), training=training)

    # Building. The runtime is given a copy, so that later edits do not reach a session.

    def build(
        self,
        model: Model,
        inputs: Inputs | None = None,
        *,
        loss: Loss | None = None,
        target: str | None = None,
        optimizer: AnyOptimizer | None = None,
        outputs: Sequence[str] | None = None,
        observe: Sequence[str] = (),
    ) -> Session:
        """Compile `model` for the example `inputs`. With an optimizer the session trains, else it infers."""
        from ipu_kit.runtime.build import build

        return build(
            self.copy(),
            model,
            inputs,
            loss=loss,
            target=target,
            optimizer=optimizer,
            outputs=outputs,
            observe=observe,
        )

    def check(
        self,
        model: Model,
        inputs: Inputs | None = None,
        *,
        loss: Loss | None = None,
        target: str | None = None,
        optimizer: AnyOptimizer | None = None,
        outputs: Sequence[str] | None = None,
        verify: bool = False,
        observe: Sequence[str] = (),
    ) -> list[Problem]:
        """Everything that would stop `build`, found without a device or a compile. It raises nothing."""
        from ipu_kit.runtime.build import check

        try:
            strategy = self.copy()
        except ConfigError as error:
            return error.problems
        return check(
            strategy,
            model,
            inputs,
            loss=loss,
            target=target,
            optimizer=optimizer,
            outputs=outputs,
            verify=verify,
            observe=observe,
        )

    def plan(
        self,
        model: Model,
        inputs: Inputs | None = None,
        *,
        loss: Loss | None = None,
        target: str | None = None,
        optimizer: AnyOptimizer | None = None,
        outputs: Sequence[str] | None = None,
        observe: Sequence[str] = (),
    ) -> Plan:
        """Estimate memory and work on each IPU, without a device or a compile."""
        from ipu_kit.runtime.build import plan

        return plan(
            self.copy(),
            model,
            inputs,
            loss=loss,
            target=target,
            optimizer=optimizer,
            outputs=outputs,
            observe=observe,
        )

    def build_generator(
        self,
        model: Any,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        tokenizer: Any = None,
        max_source_length: int | None = None,
        source_example: Mapping[str, Any] | None = None,
        chunk_size: int | None = None,
        candidates: int | Literal["all"] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> Generator:
        """Compile a transformers model, or a bundle of one, for generating text. See docs/generation.md."""
        from ipu_kit.generation.build import build_generator

        return build_generator(
            self.copy(),
            model,
            batch_size=batch_size,
            max_length=max_length,
            tokenizer=tokenizer,
            max_source_length=max_source_length,
            source_example=source_example,
            chunk_size=chunk_size,
            candidates=candidates,
            defaults=defaults,
        )

    def check_generator(self, model: Any, **options: Any) -> list[Problem]:
        """`check`, for the arguments of `build_generator`."""
        from ipu_kit.generation.build import check_generator

        return check_generator(self, model, **options)

    def plan_generator(self, model: Any, **options: Any) -> Plan:
        """`plan`, for the arguments of `build_generator`."""
        from ipu_kit.generation.build import plan_generator

        return plan_generator(self, model, **options)

    def export_generator(self, model: Any, directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a bundle that `build_generator` takes on a host without transformers, with the same arguments."""
        from ipu_kit.generation.build import export_generator

        export_generator(self, model, directory, **options)
