"""Tables and figures in a plain two-column article."""

import re
import subprocess

# A table that is too wide would shrink itself, which here is a complaint.
PREAMBLE = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\renewcommand{\resizebox}[3]{\typeout{Shrunk from \the\wd0}#3}
"""


def typeset(floats, folder, preamble=PREAMBLE):
    """Write all.pdf, and return TeX's complaints about what is too wide or too tall."""
    body = "\n\\clearpage\n".join(floats)
    (folder / "all.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return re.findall(r"Overfull \\hbox.*\n.*|Float too large.*|Shrunk from.*", done.stdout)
