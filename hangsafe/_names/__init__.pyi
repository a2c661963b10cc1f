# What `@export` adds at run time, for type checkers. `make names` writes the files beside this one.
