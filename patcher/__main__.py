import sys

from patcher.cli.main import main

sys.exit(main())
