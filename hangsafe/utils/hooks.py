"""What registering a hook returns."""

from hangsafe._base.hooks import RemovableHandle

__all__ = ["RemovableHandle"]
