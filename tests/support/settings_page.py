"""Writes the table in docs/settings.md from the declarations."""

import re
from pathlib import Path

from deepseek_cursor_proxy.settings.schema import DECLARATIONS, default_text


def table():
    rows = ["| Key | Default | Meaning | Other variables |", "|---|---|---|---|"]
    for name, item in DECLARATIONS.items():
        default = f"`{default_text(name)}`" if default_text(name) else ""
        variables = [f"`{variable}`" for variable in item.variables]
        variables += [f"`{variable}` (Cursor backend)" for variable in item.cursor_variables]
        meaning = item.help + ("" if item.has_flag else " It has no flag.")
        rows.append(f"| `{name}` | {default} | {meaning} | {', '.join(variables)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    page = Path("docs/settings.md")
    text = re.sub(r"\| Key \| Default .*\n(\|.*\n)*", lambda _: table(), page.read_text(encoding="utf-8"), count=1)
    page.write_text(text, encoding="utf-8")
