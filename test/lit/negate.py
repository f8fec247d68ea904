"""`not COMMAND`: succeeds if the command exits with status 1, and so did not crash."""

import subprocess
import sys

sys.exit(subprocess.run(sys.argv[1:]).returncode != 1)
