"""rich joins a spinner's thread while it holds the lock that the thread takes to redraw."""

# faulty: rich==10.15.1
# fixed: rich==10.15.2

import io

import rich.console

terminal = rich.console.Console(file=io.StringIO(), force_terminal=True)
with terminal.status("loading") as spinner:
    for shard in range(3):
        spinner.update(f"loading shard {shard}")
