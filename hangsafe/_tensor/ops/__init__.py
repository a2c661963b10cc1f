"""The ops on tensors, a file per family. Each checks its arguments, calls a back end and records its gradient."""
