"""The MkDocs hook that brings files from outside ``docs/`` into the site.

Pages link to the samples and the changelog by relative paths, which work in a checkout. The site
has only ``docs/``, so each file or folder that is linked to becomes a page under ``outside/``.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK_TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Point each link that leaves ``docs/`` at a new page, which shows the file."""
    pages = {DOCS / file.src_uri: file for file in files.documentation_pages()}
    unread = list(pages)

    def relink(link: str, source: Path) -> str:
        target = (source.parent / link).resolve()
        if not target.exists():
            return link  # MkDocs reports it.
        if not target.is_relative_to(DOCS) and target not in pages:
            pages[target] = File.generated(config, _uri(target), content=_as_markdown(target))
            files.append(pages[target])
            unread.append(target)
        return Path(os.path.relpath(_uri(target), Path(_uri(source)).parent)).as_posix()

    while unread:
        source = unread.pop()
        if source.suffix == ".md":
            pages[source].content_string = LINK_TARGET.sub(
                lambda link, source=source: relink(link[0], source), pages[source].content_string
            )
    return files


def _uri(path: Path) -> str:
    """Return the place in the site of a file of the repository."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"outside/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _as_markdown(path: Path) -> str:
    if path.is_dir():
        sections = ("#" + _as_markdown(file) for file in sorted(path.glob("*.py")))
        return f"# `{path.relative_to(ROOT)}`\n\n" + "\n".join(sections)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}````\n"
