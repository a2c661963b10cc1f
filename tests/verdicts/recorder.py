"""`hangsafe`, which also writes every look that it judged to the file that is its first argument."""

import json
import sys
from pathlib import Path

from hangsafe_watchdog import cli
from hangsafe_watchdog.judge.saved import Series

if __name__ == "__main__":
    looks, path = [], Path(sys.argv.pop(1))
    add = Series.add
    Series.add = lambda series, look: looks.append(look) or add(series, look)
    try:
        sys.exit(cli.main())
    finally:
        path.write_text(json.dumps(looks, default=vars))
