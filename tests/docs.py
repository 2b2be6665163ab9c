"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)
