"""`python -m rocfuse` is the `rocfuse` command."""

import sys

from rocfuse.tools.main import main

sys.exit(main())
