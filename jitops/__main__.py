import sys

from jitops.cli import main

sys.exit(main())
