"""The `hangsafe` command and the watcher behind it. Loads neither NumPy nor CuPy."""
