"""`hs.hub` and `hs.utils.model_zoo` can be imported, but download nothing."""

import os
import re
from urllib.parse import urlparse  # noqa: F401  (timm imports it from here)

from hangsafe._base import missing

HASH_REGEX = re.compile(r"-([0-9a-f]*)\.")
load = load_url = load_state_dict_from_url = download_url_to_file = missing.refusing(
    "downloading through hub", "fetch a safetensors file, as with huggingface_hub, and read it with hs.load"
)


def get_dir() -> str:
    return os.path.join(os.environ.get("TORCH_HOME") or os.path.expanduser("~/.cache/torch"), "hub")
