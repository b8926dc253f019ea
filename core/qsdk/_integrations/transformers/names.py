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

    def transposes(self, key: str) -> bool:
        return self._conversion(key)[2] == [("Transpose", None)]

    def stacked(self, key: str) -> tuple[str, int | None] | None:
        name, source, steps = self._conversion(key)
        if steps == [("MergeModulelist", 0), ("Concatenate", 1)] and source[1] == 2:
            return name, source[0]
        return (name, None) if steps == [("MergeModulelist", 0)] else None

    def _conversion(self, key: str) -> tuple[str, tuple[int, int], list[tuple[str, int | None]]]:
        """Its new name, which it is of how many sources, and each step with its dimension."""
        name, pattern = self._rename(key, self.expected)
        rule = next((rule for rule in self.rules if pattern in rule.source_patterns), None)
        if not rule:
            return name, (0, 0), []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        return name, (rule.source_patterns.index(pattern), len(rule.source_patterns)), steps
