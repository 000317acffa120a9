"""Rewrites the table in docs/options.md from the options' declarations."""

import re
from pathlib import Path

from splitserve.cli.flags import markdown_table

if __name__ == "__main__":
    page = Path(__file__).resolve().parent.parent / "docs" / "options.md"
    page.write_text(re.sub(r"(?m)^\| Flag .*(\n\|.*)*", lambda _: markdown_table(), page.read_text(), count=1))
