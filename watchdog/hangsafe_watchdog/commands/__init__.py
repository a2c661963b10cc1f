"""One module for each command. See `cli.COMMANDS`."""
