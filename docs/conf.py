"""`make site`: the README, these pages and the executed notebooks as one browsable site."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "site"))

project = html_title = "STT Workbook"
extensions = ["myst_nb", "for_readers"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "results/*.ipynb"]
nb_execution_mode = "off"
nb_code_prompt_show, nb_code_prompt_hide = "Show the code", "Hide the code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes_action = "q"  # quotes only, or --help would get a dash
html_math_renderer = "mathml"
html_theme = "furo"
templates_path = ["site/templates"]
html_static_path = ["site/static"]
html_extra_path = ["site/root"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_show_copyright = html_show_sphinx = html_copy_source = False
