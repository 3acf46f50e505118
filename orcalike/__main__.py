"""`python -m orcalike`, the same as the `orcalike` command."""

import sys

from orcalike.cli.main import main

sys.exit(main())
