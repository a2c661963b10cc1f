"""What a script may ask of convolutions through `hs.backends.cudnn`. A captured step keeps what it started with."""

from hangsafe._base import settings

allow_tf32 = True
deterministic = False


def may_use_tf32() -> bool:
    return allow_tf32 and settings.current().tf32
