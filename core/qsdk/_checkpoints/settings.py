"""A quantization config, read without regard to letter case."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from qsdk._errors import CheckpointError

_REQUIRED: Any = object()
_NUMBER = re.compile(r"\s*-?\d{1,19}\s*")


class Settings:
    def __init__(self, values: object, where: object) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{where} must be a JSON object, not {str(values)[:80]!r}")
        self.raw, self.where = values, where
        self._values = {str(key).lower(): value for key, value in values.items() if value is not None}
        self._asked: set[str] = set()

    def get(self, *keys: str, default: Any = None) -> Any:
        """The first of `keys` that is set: writers differ in what they call a setting."""
        self._asked.update(keys)
        value = next((self._values[key] for key in keys if key in self._values), default)
        if value is _REQUIRED:
            raise CheckpointError(f"{self.where} lacks {keys[0]}")
        return value

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._asked]

    def invalid(self, key: str, value: object, wanted: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {key} is {str(value)[:80]!r}, but qsdk reads {wanted}")

    def integer(self, *keys: str, among: Collection[int] = range(1, 2**31), default: Any = _REQUIRED) -> int:
        value = self.get(*keys, default=default)
        if (isinstance(value, float) and value.is_integer()) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
            value = int(value)
        if type(value) is not int or value not in among:
            wanted = f"integers from {among.start} to {among.stop - 1}" if isinstance(among, range) else str(among)
            raise self.invalid(keys[0], value, wanted)
        return value

    def real(self, *keys: str, default: Any = _REQUIRED) -> float:
        value = self.get(*keys, default=default)
        if type(value) not in (int, float) or not abs(value) < 1e38:
            raise self.invalid(keys[0], value, "a finite number")
        return float(value)

    def word(self, *keys: str, among: Collection[str], default: Any = _REQUIRED) -> str:
        value = self.get(*keys, default=default)
        if (word := str(value).strip().lower()) not in among:
            raise self.invalid(keys[0], value, ", ".join(among))
        return word

    def flag(self, *keys: str, default: bool = False) -> bool:
        return self.word(*keys, among=("true", "false", "1", "0"), default=default) in ("true", "1")

    def entry(self, key: str, name: str) -> Settings:
        """One layer's settings, from a section that has them by name. It may have none."""
        if not isinstance(listed := self.get(key, default={}), Mapping):
            raise self.invalid(key, listed, "a JSON object")
        return Settings(listed.get(name, {}), f"{self.where}.{key}.{name}")

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, default={}), f"{self.where}.{key}")
