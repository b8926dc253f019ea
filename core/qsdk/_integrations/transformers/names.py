from typing import Any

from qsdk._compat.transformers import ignored_keys, renaming_rules


class TransformersNames:
    """`Names`, by transformers' own rules."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self._rename, self.rules = renaming_rules(model, key_mapping)
        self.expected, self.ties, self.ignored = model.state_dict(), model.all_tied_weights_keys, ignored_keys(model)
        self.base = f"{model.base_model_prefix}." if model.base_model is not model else ""

    def __call__(self, key: str) -> tuple[str, bool]:
        name, pattern = (key, None) if key in self.expected else self._rename(key, self.expected)
        return name, pattern is not None

    def stacked(self, key: str) -> tuple[str, int | None] | None:
        name, pattern = self._rename(key, self.expected)
        rule = next((rule for rule in self.rules if pattern in rule.source_patterns), None)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations] if rule else []
        if rule and steps == [("MergeModulelist", 0), ("Concatenate", 1)] and len(rule.source_patterns) == 2:
            return name, rule.source_patterns.index(pattern)
        return (name, None) if steps == [("MergeModulelist", 0)] else None
