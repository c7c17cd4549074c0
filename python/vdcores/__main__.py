import sys

from vdcores.cli import main

sys.exit(main())
