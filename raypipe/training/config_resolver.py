"""Replace a config's `auto` values one at a time, and record the reason for each."""

from typing import Any

from raypipe.config import Config
from raypipe.training.plan import ResolvedSetting


class ConfigResolver:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.resolved_settings: list[ResolvedSetting] = []

    def get_value(self, key: str) -> Any:
        return self.config.get_value(key)

    def override_value(self, key: str, value: Any, reason: str) -> None:
        """Set `key`, even if the user or the recipe has specified it."""
        self.config = self.config.with_overrides({key: value})
        self.resolved_settings = [setting for setting in self.resolved_settings if setting.key != key]
        self.resolved_settings.append(ResolvedSetting(key=key, value=value, reason=reason))

    def resolve_auto(self, key: str, value: Any, reason: str) -> Any:
        """Set `key` if it is `auto`, and return its effective value."""
        if self.get_value(key) == "auto":
            self.override_value(key, value, reason)
        return self.get_value(key)

    def set_default(self, key: str, value: Any) -> None:
        """Set `key` if it is `auto`, without listing it in the plan: for constants, and settings without an effect."""
        if self.get_value(key) == "auto":
            self.config = self.config.with_overrides({key: value})
