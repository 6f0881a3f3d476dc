"""`python -m rewritelang` is the `rewritelang` command."""

import sys

from rewritelang.cli import main

sys.exit(main())
