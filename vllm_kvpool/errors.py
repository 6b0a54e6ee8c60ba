"""The error that a user can fix."""


class ConfigError(ValueError):
    """Stops start-up. The message names the setting, its value and the fix."""
