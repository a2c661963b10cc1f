"""What every other part may use: settings, the variables of launchers, and the names of the journal's roles."""
