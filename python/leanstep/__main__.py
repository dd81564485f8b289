"""`python -m leanstep` is the `leanstep` command."""

import sys

from leanstep.cli import main

if __name__ == "__main__":
    sys.exit(main())
