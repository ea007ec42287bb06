import sys

from clipsieve.cli import main

sys.exit(main())
