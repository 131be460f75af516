"""An executed notebook as one HTML file that loads nothing from the network."""

import html
from typing import Any

from docutils.utils.math import MathError
from docutils.utils.math.latex2mathml import tex2mathml
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from stt_lib.support.files import rewrite_notebook_links

# nbconvert's own page, without the blocks that load require.js, MathJax, Mermaid and the widgets' scripts.
_TEMPLATE = """{% extends "lab/index.html.j2" %}
{% block html_head_js %}{% endblock %}
{% block jupyter_widgets %}{% endblock %}
{% block html_head_js_mathjax %}<style>math[display=block] { margin: .8em 0 }</style>{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}
"""


class _MathMLRenderer(IPythonRenderer):
    """Formulas become MathML, which browsers render without a script."""

    def inline_math(self, body: str) -> str:
        return _render_formula(body, block=False)

    def block_math(self, body: str) -> str:
        return _render_formula(body, block=True)

    def latex_environment(self, name: str, body: str) -> str:
        return _render_formula(rf"\begin{{{name}}}{body}\end{{{name}}}", block=True)


def render_page(notebook: Any, name: str) -> str:
    def render_markdown(source: str) -> str:
        attachments = {key: file for cell in notebook.cells for key, file in cell.get("attachments", {}).items()}
        return str(MarkdownWithMath(renderer=_MathMLRenderer(escape=False, attachments=attachments)).render(source))

    exporter = HTMLExporter(raw_template=_TEMPLATE)
    exporter.markdown2html = render_markdown
    return rewrite_notebook_links(exporter.from_notebook_node(notebook, {"metadata": {"name": name}})[0])


def _render_formula(latex: str, block: bool) -> str:
    try:
        return str(tex2mathml(latex, as_block=block))
    except MathError:  # a command that docutils does not know
        return f"<code>{html.escape(latex)}</code>"
