"""Training one model on several replicas or ranks."""

from hangsafe.nn.parallel.data_parallel import DataParallel
from hangsafe.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]
