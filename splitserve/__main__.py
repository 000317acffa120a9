import sys
from pathlib import Path

from splitserve.cli.main import main

if not sys.flags.safe_path:  # `python -m` puts the working folder first, where a common.py would hide our package
    sys.path[0] = str(Path(__file__).parent.parent)
main()
