"""diffusers' private names. Importing this does not import it."""

from typing import Any

DIFFUSERS_CLASS = "_class_name"  # a key of its config.json


def float32_modules(model: Any) -> list[str]:
    names = model._keep_in_fp32_modules or []
    return [names] if isinstance(names, str) else list(names)


def ignored_keys(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_load_unexpected or ())


def drop_from_config(model: Any, key: str) -> None:
    kept = {name: value for name, value in model.config.items() if name not in (key, "_pre_quantization_dtype")}
    model._internal_dict = type(model.config)(kept)


class QuantizerHooks:
    """Hands the two methods that diffusers calls around loading to `before_loading` and `after_loading`."""

    def _process_model_before_weight_loading(self: Any, model: Any, **_: Any) -> None:
        self.before_loading(model)

    def _process_model_after_weight_loading(self: Any, model: Any, **_: Any) -> None:
        self.after_loading(model)
