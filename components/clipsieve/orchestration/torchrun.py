"""torchrun in a pod. The other nodes get its address, since they cannot look up its host name."""

import os
import sys

if __name__ == "__main__":
    from torch.distributed.run import main

    main([f"--local-addr={os.environ['POD_IP']}", *sys.argv[1:]])
