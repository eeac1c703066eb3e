"""Lets `python -m kilnlm` stand in for the `kilnlm` command."""

import sys

from kilnlm.cli import main

sys.exit(main())
