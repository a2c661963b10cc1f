"""Where facts come from: journals, /proc, py-spy and other hosts."""
