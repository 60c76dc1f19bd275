import sys

from gpulb.cli.main import main

sys.exit(main())
