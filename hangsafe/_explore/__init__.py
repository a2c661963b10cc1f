"""The part of `hangsafe explore` and `hangsafe replay` that runs inside the program. See docs/internals/explore.md.

Nothing else imports this package. It loads as the interpreter starts, so it imports only what is built in.
"""

import os

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")

# Names the folder through which the command speaks to the first Python that starts. It is not a setting.
FOLDER_VARIABLE = "_HANGSAFE_EXPLORE"
