"""`utils.data._utils.collate`, from where older scripts take `default_collate`."""

from hangsafe.utils.data import default_collate  # noqa: F401

__path__: list[str] = []
