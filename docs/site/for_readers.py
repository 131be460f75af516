"""A Sphinx extension: folded code, formulas that need no network, alt text, the code itself, and a search."""

import ast
import base64
import hashlib
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx

from stt_lib.support.files import rewrite_notebook_links

ARCHIVE = "stt-workbook.zip"
CODE_DIRECTORIES = ["stt_lib", "notebooks", "data_manifests", "docs", "tests", "tools"]
TOP_FILES = "README.md CHANGELOG.md Makefile pyproject.toml requirements.txt conftest.py .python-version".split()


def fold_code(app: Sphinx, name: str, source: list[str]) -> None:
    """Fold every cell's code, and show the parameters once, at the end and as they were run.

    A notebook that defines a function teaches its code, which therefore stays open.
    """
    if not name.startswith("results/"):
        return
    notebook, parameters = json.loads(source[0]), {}
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    teaches_code = any(re.search("^def ", "".join(cell["source"]), re.MULTILINE) for cell in code)
    for cell in code:
        if {"parameters", "injected-parameters"} & set(cell["metadata"].get("tags", [])):
            parameters |= {
                ast.unparse(line.targets): ast.unparse(line) for line in ast.parse("".join(cell["source"])).body
            }
            notebook["cells"].remove(cell)
        cell["metadata"] = {"tags": [] if teaches_code else ["hide-input"]}
    prompts = {"code_prompt_show": "Show the parameters of this run", "code_prompt_hide": "Hide the parameters"}
    parameters_cell = {
        "source": "\n".join(parameters.values()),
        "metadata": {"tags": ["hide-input"], "mystnb": prompts},
    }
    notebook["cells"].append(
        {"cell_type": "code", "id": "as-run", "outputs": [], "execution_count": None} | parameters_cell
    )
    source[0] = json.dumps(notebook)


def restore_alt_texts(app: Sphinx, tree: nodes.document) -> None:
    """MyST-NB drops an output's alt text. It names the file by its content, which finds the text again."""
    path, alt_texts = Path(app.env.doc2path(app.env.docname)), {}
    for cell in json.loads(path.read_bytes())["cells"] if path.suffix == ".ipynb" else []:
        for output in cell.get("outputs", []):
            for mime_type, metadata in output.get("metadata", {}).items():
                if mime_type.startswith("image/"):
                    content = base64.b64decode("".join(output["data"][mime_type]))
                    alt_texts[hashlib.sha256(content).hexdigest()] = metadata["alt"]
    for image in tree.findall(nodes.image):
        image["alt"] = alt_texts.get(Path(image["uri"]).stem, image.get("alt", ""))


def link_to_pages(app: Sphinx, name: str, template: str, context: dict[str, Any], tree: Any) -> None:
    """An output links to notebooks, which are pages here."""
    context["body"] = rewrite_notebook_links(context.get("body", ""))


def add_code_link(app: Sphinx, name: str, template: str, context: dict[str, Any], tree: Any) -> None:
    """Below a result's title, and at the end of any other page."""
    archive = f'<a href="{context["pathto"](ARCHIVE, 1)}">the workbook\'s code</a>'
    if name.startswith("results/"):
        notebook = f"notebooks/{Path(name).name}.ipynb"
        note = f"This page is a run of <code>{notebook}</code>. That and the library, <code>stt_lib/</code>, are in"
        context["body"] = context["body"].replace("</h1>", f'</h1><p class="stt-code">{note} {archive}.</p>', 1)
    else:
        context["body"] += f'<p class="stt-code">Download {archive}: the library, the notebooks and this manual.</p>'


def pack_code(app: Sphinx, error: Exception | None) -> None:
    root = Path(app.srcdir)
    paths = [
        path.relative_to(root)
        for name in CODE_DIRECTORIES
        for path in sorted((root / name).rglob("*"))
        if path.is_file()
    ]
    with zipfile.ZipFile(app.outdir / ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [*map(Path, TOP_FILES), *paths]:
            is_excluded = any(part.startswith(".") or part in ("__pycache__", "runs") for part in path.parts)
            if str(path) in TOP_FILES or not is_excluded:
                archive.write(root / path, "stt-workbook" / path)


def index_sections(app: Sphinx, error: Exception | None) -> None:
    """Write sections.js, which search.js reads: the text of each section as a reader sees it."""
    sections = []
    for name in [] if error else sorted(app.env.found_docs - {app.config.root_doc}):
        page = BeautifulSoup((app.outdir / f"{name}.html").read_text(encoding="utf-8"), "html.parser").article
        for element in page.select(".headerlink, details.hide, .stt-files, .stt-code, math"):
            element.extract()
        title = page.h1.get_text()
        for section in reversed(page.find_all("section")):  # the inner ones leave first, so that no text counts twice
            heading = section.extract().find(re.compile("^h[1-6]$")).extract().get_text()
            sections.append(
                {
                    "address": f"{name}.html#{section['id']}",
                    "title": title if heading == title else f"{title}: {heading}",
                    "text": " ".join(section.get_text().split()),
                }
            )
    (app.outdir / "sections.js").write_text(f"const SECTIONS = {json.dumps(sections)};\n", encoding="utf-8")


def copy_exports(app: Sphinx, error: Exception | None) -> None:
    for directory in [] if error else Path(app.srcdir, "results").glob("*/"):
        hidden = shutil.ignore_patterns(".*", "pictures.json")
        shutil.copytree(directory, app.outdir / "results" / directory.name, ignore=hidden, dirs_exist_ok=True)


def render_formula(writer: Any, node: nodes.Element) -> None:
    block = isinstance(node, nodes.math_block)
    markup = tex2mathml(node.astext(), as_block=block)
    writer.body.append(f'<div class="formula">{markup}</div>' if block else markup)
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (render_formula, None), (render_formula, None))
    app.connect("source-read", fold_code)
    app.connect("doctree-read", restore_alt_texts, priority=100)
    app.connect("html-page-context", link_to_pages, priority=100)
    app.connect("html-page-context", add_code_link)
    for step in (copy_exports, pack_code, index_sections):
        app.connect("build-finished", step)
