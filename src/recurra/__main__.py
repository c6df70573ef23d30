"""`python -m recurra`, and so `torchrun -m recurra`."""

import sys

from recurra.cli.main import main

sys.exit(main())
