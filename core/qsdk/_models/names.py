"""transformers' own rules from a file's tensor names to a model's."""

from typing import Any

from torch import Tensor


class Names:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        rules = get_model_conversion_mapping(model)
        kinds = ([rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter))
        self._rename, self._rules, self._prefix = rename_source_key, tuple(kinds), model.base_model_prefix
        self.expected: dict[str, Tensor] = model.state_dict()

    def __call__(self, key: str) -> tuple[str, bool]:
        """The model's name, and whether transformers must first merge or split the tensor."""
        if key in self.expected:
            return key, False
        name, pattern = self._rename(key, *self._rules, self._prefix, self.expected)
        return name, pattern is not None

    def stacked(self, key: str) -> tuple[str, int | None] | None:
        """For one expert's matrix, if transformers does no more than stack it: the stack's name in the model.

        Then 0 or 1 if it is the first or second half of that stack's outputs, or None if it is all of them.
        """
        name, pattern = self._rename(key, *self._rules, self._prefix, self.expected)
        rule = next((rule for rule in self._rules[1] if pattern in rule.source_patterns), None)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations] if rule else []
        if rule and steps == [("MergeModulelist", 0), ("Concatenate", 1)] and len(rule.source_patterns) == 2:
            return name, rule.source_patterns.index(pattern)
        return (name, None) if steps == [("MergeModulelist", 0)] else None
