"""Loads a transformers model and its tokenizer or image processor, with the head that a job's labels need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.job.data.tables import folded
from ipu_kit.job.schema import Model
from ipu_kit.job.user_code import blamed_on, optional_module


def _transformers(key: str = "model.hf") -> Any:
    return optional_module("transformers", key, "hf")


def load_pretrained(section: Model, classes: Sequence[str], generating: bool) -> torch.nn.Module:
    transformers, args = _transformers(), dict(section.args)
    with blamed_on(f"model.hf: loading {section.hf!r}"):
        class_name = section.hf_class or (generating and generating_class(section)) or "AutoModel"
        loader: Any = getattr(transformers, class_name, None)
        if not hasattr(loader, "from_pretrained"):
            hint = near_matches(class_name, dir(transformers))
            raise ConfigError(f"model.class: transformers has no model class {class_name!r}.{hint}")
        if classes and "id2label" not in args and args.get("num_labels") != 1:
            if args.pop("num_labels", len(classes)) != len(classes):
                raise ConfigError(
                    f"model.args.num_labels is {section.args['num_labels']}, but the data has the {len(classes)} "
                    f"labels {', '.join(classes[:20])}. Leave it out, or list all classes in data.labels."
                )
            args["id2label"] = dict(enumerate(classes))
            args["label2id"] = {name: number for number, name in enumerate(classes)}
        count = len(args.get("id2label", ())) or args.get("num_labels")
        if count and len(saved_classes(section)) not in (0, count):
            args.setdefault("ignore_mismatched_sizes", True)  # A new head replaces the saved one.
            args.setdefault("problem_type", None)
        model = loader.from_pretrained(section.hf, **{**args, "trust_remote_code": False})
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model.class: {class_name} loads no torch model. Name one such as AutoModel.")
    config: Any = getattr(model, "config", None)
    if getattr(config, "use_cache", False):
        config.use_cache = False  # A static graph has no use for past keys and values.
    return model.float()  # The strategy chooses the precision, whatever the weights were saved in.


def _place(section: Model) -> dict[str, Any]:
    """The arguments that say where a model's files are."""
    names = ("revision", "subfolder", "cache_dir", "local_files_only")
    return {
        **{name: section.args[name] for name in names if name in section.args},
        "trust_remote_code": False,
    }


def saved_config(section: Model) -> Any:
    with blamed_on(f"model.hf: loading {section.hf!r}"):
        return _transformers().AutoConfig.from_pretrained(section.hf, **_place(section))


def saved_file(section: Model, name: str) -> str | None:
    """The path of one of the model's files, if it has that."""
    place = {key: value for key, value in _place(section).items() if key != "trust_remote_code"}
    try:
        return _transformers().utils.cached_file(section.hf, name, **place)
    except OSError:
        return None


def generating_class(section: Model) -> str | None:
    saved = saved_config(section).architectures or ()
    return next(
        (name for name in saved if getattr(getattr(_transformers(), name, None), "can_generate", bool)()),
        None,
    )


def classifier_class(section: Model) -> str | None:
    endings = ("ForSequenceClassification", "ForImageClassification")
    return next((name for name in saved_config(section).architectures or () if name.endswith(endings)), None)


def trained_head(section: Model) -> str | None:
    """The class that the model was saved as, if that has a head for a task other than language modelling."""
    endings = ("Classification", "ForQuestionAnswering")
    return next((name for name in saved_config(section).architectures or () if name.endswith(endings)), None)


def saved_classes(section: Model) -> list[str]:
    """The labels of the head that the model was saved with. Empty if it has none."""
    names = saved_config(section).id2label if classifier_class(section) else {}
    return [str(names[number]) for number in sorted(names)]


def classes_for(section: Model, words: Sequence[str]) -> list[str]:
    """A model that knows all of `words` keeps its own order, since its head is trained for that."""
    given = section.args.get("id2label")
    own = [str(given[key]) for key in sorted(given, key=int)] if given else saved_classes(section)
    return own if set(map(folded, words)) <= set(map(folded, own)) else list(words)


def load_tokenizer(key: str, name: str, section: Model) -> Any:
    with blamed_on(f"{key}: loading {name!r}"):
        place = _place(section) if name == section.hf else {"trust_remote_code": False}
        tokenizer = _transformers(key).AutoTokenizer.from_pretrained(name, **place)
    if (
        len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    ):  # For want of files, transformers makes an empty one.
        raise ConfigError(f"{name} has no tokenizer. Name one with {key}.")
    return tokenizer


def load_image_processor(section: Model) -> Any:
    with blamed_on(f"model.hf: loading the image processor of {section.hf!r} (data.image_size needs none)"):
        return _transformers().AutoImageProcessor.from_pretrained(section.hf, **_place(section))
