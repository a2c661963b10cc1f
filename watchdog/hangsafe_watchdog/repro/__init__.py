"""`hangsafe repro`: the catalogue of cases, one run of one, and the table of results."""
