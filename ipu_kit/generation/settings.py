"""The settings of one request, under transformers' names and with its defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Dict, List, Literal, Optional, Set, Union

from pydantic import BaseModel, Field, PrivateAttr, field_validator
from typing_extensions import Annotated

from ipu_kit.config.types import STRICT, Count, Positive, Text, plain
from ipu_kit.config.validation import reported
from ipu_kit.errors import ConfigError

Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
Share = Annotated[float, Field(ge=0, le=1)]

# They change how transformers computes, and not what.
_HARMLESS = frozenset(["use_cache", "cache_implementation", "disable_compile", "synced_gpus", "low_memory"])
# Each with the value at which it does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(["guidance_scale", "num_beam_groups"], 1),
    **dict.fromkeys(["penalty_alpha", "diversity_penalty", "token_healing", "return_timestamps"], 0),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "output_logits"], 0),
    **dict.fromkeys(["dola_layers", "force_words_ids", "constraints", "watermarking_config"]),
    **dict.fromkeys(["assistant_model", "prompt_lookup_num_tokens", "inputs_embeds"]),
}
_OBJECTS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
# The settings whose tokens must be in the vocabulary.
TOKEN_LISTS = ("forced_bos_token_id", "forced_eos_token_id", "bad_words_ids", "sequence_bias")


class Settings(BaseModel):
    model_config = STRICT

    max_new_tokens: Optional[Count] = None
    max_length: Optional[Count] = None
    min_new_tokens: Optional[Natural] = None
    min_length: Natural = 0
    max_time: Optional[Positive] = None
    stop_strings: List[Text] = []

    do_sample: bool = False
    seed: Optional[Annotated[int, Field(ge=-(2**63), lt=2**64)]] = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Natural = 50
    top_p: Share = 1.0
    top_h: Optional[Annotated[float, Field(gt=0, le=1)]] = None
    min_p: Optional[Share] = None
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0
    eta_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0

    num_beams: Count = 1
    num_return_sequences: Count = 1
    length_penalty: float = 1.0
    early_stopping: Union[bool, Literal["never"]] = False

    repetition_penalty: Positive = 1.0
    encoder_repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Natural = 0
    encoder_no_repeat_ngram_size: Natural = 0
    bad_words_ids: Optional[List[Annotated[List[Natural], Field(min_length=1)]]] = None
    sequence_bias: Optional[List[List[Union[List[Natural], float]]]] = None
    suppress_tokens: List[Natural] = []
    begin_suppress_tokens: List[Natural] = []
    forced_bos_token_id: Optional[Natural] = None
    forced_eos_token_id: List[Natural] = []
    exponential_decay_length_penalty: Optional[Annotated[List[float], Field(min_length=2, max_length=2)]] = (
        None
    )
    remove_invalid_values: bool = False
    renormalize_logits: bool = False
    logits_processor: List[Callable[..., Any]] = []
    stopping_criteria: List[Callable[..., Any]] = []
    prefix_allowed_tokens_fn: Optional[Callable[..., Any]] = None

    pad_token_id: Optional[int] = None
    bos_token_id: Optional[int] = None
    eos_token_id: List[int] = []
    decoder_start_token_id: Optional[Natural] = None

    return_dict_in_generate: bool = False
    output_scores: bool = False

    # For speech.
    language: Optional[Text] = None
    task: Optional[Text] = None
    lang_to_id: Dict[str, int] = {}
    task_to_id: Dict[str, int] = {}
    no_timestamps_token_id: Optional[int] = None
    forced_decoder_ids: List[List[Optional[int]]] = []

    _given: Set[str] = PrivateAttr(default_factory=set)

    @field_validator("eos_token_id", "forced_eos_token_id", "stop_strings", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, (int, str)) else value

    @field_validator("sequence_bias", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        return [[list(ids), bias] for ids, bias in value.items()] if isinstance(value, dict) else value

    def is_given(self, name: str) -> bool:
        """Whether it came with the request, and not from the model's generation_config."""
        return name in self._given

    @property
    def padding(self) -> int:
        return self.pad_token_id if self.pad_token_id is not None else next(iter(self.eos_token_id), 0)


def read_settings(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """`defaults` is the model's generation_config. As in transformers, None turns one of them off."""
    given = dict(given)
    config = given.pop("generation_config", None)
    if config is not None and not isinstance(config, Mapping) and not hasattr(config, "to_diff_dict"):
        raise ConfigError(
            f"generation_config must be a GenerationConfig or a dict, not {type(config).__name__}."
        )
    if config is not None:
        defaults = {**defaults, **(config if isinstance(config, Mapping) else config.to_diff_dict())}
    known = {
        name: value
        for name, value in defaults.items()
        if name in Settings.model_fields or name in _UNSUPPORTED
    }
    values = {
        name: value
        for name, value in {**known, **given}.items()
        if value is not None and name not in _HARMLESS
    }
    if "top_k" in given and given["top_k"] is None:
        values["top_k"] = 0
    for name in values.keys() & _UNSUPPORTED.keys():
        value = values.pop(name)
        if not isinstance(value, (int, float)) or value != _UNSUPPORTED[name]:
            raise ConfigError(f"A generator does not support {name}. Pass {name}=None.")
    with reported(Settings):
        settings = Settings.model_validate(
            {
                name: (list(value) if isinstance(value, (list, tuple)) else value)
                if name in _OBJECTS
                else plain(value)
                for name, value in values.items()
            }
        )
    settings._given = {name for name in given if name in values}
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    if settings.do_sample and not settings.temperature:
        raise ConfigError("temperature is 0, at which nothing can be sampled. Pass do_sample=False.")
    count, beams = settings.num_return_sequences, settings.num_beams
    if count > beams and (beams > 1 or not settings.do_sample):
        raise ConfigError(f"num_return_sequences is {count}. That needs do_sample, or as many beams.")
