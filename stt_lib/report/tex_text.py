"""Any Unicode text as LaTeX that pdflatex compiles with no package, and the width of that text."""

import re
import unicodedata

TOKEN_PATTERN = re.compile(r"\[[-+]?[\d.]+, [-+]?[\d.]+\]|[^\s/_]{1,16}[/_]?|\S")
"""A token is never broken across lines: an interval, or up to 16 characters of a word."""

# Each entry is a character followed by its source.
_MATH_ENTRIES = r"""
    α\alpha β\beta γ\gamma δ\delta ε\varepsilon ζ\zeta η\eta θ\theta ι\iota κ\kappa λ\lambda μ\mu ν\nu ξ\xi π\pi ρ\rho
    σ\sigma ς\varsigma τ\tau υ\upsilon φ\varphi χ\chi ψ\psi ω\omega Γ\Gamma Δ\Delta Θ\Theta Λ\Lambda Ξ\Xi Π\Pi Σ\Sigma
    Υ\Upsilon Φ\Phi Ψ\Psi Ω\Omega ±\pm ×\times ÷\div ·\cdot −- ≤\leq ≥\geq ≠\neq ≈\approx ∞\infty →\to ←\gets ↑\uparrow
    ↓\downarrow ∈\in √\surd ℓ\ell °^\circ ¹^1 ²^2 ³^3""".split()
_TEXT_ENTRIES = r"""
    \\textbackslash ~\textasciitilde ^\textasciicircum <\textless >\textgreater |\textbar `\textasciigrave ß\ss æ\ae
    Æ\AE œ\oe Œ\OE ø\o Ø\O ł\l Ł\L ı\i –\textendash —\textemdash …\dots “\textquotedblleft ”\textquotedblright §\S
    ‘\textquoteleft ’\textquoteright £\pounds €\texteuro ©\copyright ¿\textquestiondown ¡\textexclamdown""".split()
_SOURCES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {entry[0]: f"{entry[1:]}{{}}" for entry in _TEXT_ENTRIES}
    | {entry[0]: f"${entry[1:]}$" for entry in _MATH_ENTRIES}
    | {'"': r"\texttt{\char34}"}
)
_ACCENT_CODE_POINTS = (0x300, 0x301, 0x302, 0x303, 0x304, 0x306, 0x307, 0x308, 0x30A, 0x30B, 0x30C, 0x323, 0x327)
_ACCENT_COMMANDS = dict(zip(map(chr, _ACCENT_CODE_POINTS), "`'^~=u.\"rHvdc", strict=True))


def replace_unsupported(text: str) -> str:
    """Replace each character that TeX's default fonts lack with its compatibility form, or else its code point.

    >>> replace_unsupported("é ﬁ 猫")
    'é fi <U+732B>'
    """

    def replace_character(character: str) -> str:
        forms = (character, unicodedata.normalize("NFKC", character))
        return next((form for form in forms if all(map(_escape_character, form))), f"<U+{ord(character):04X}>")

    return "".join(map(replace_character, unicodedata.normalize("NFC", text)))


def escape_text(text: str) -> str:
    r"""Escape the result of `replace_unsupported`, and allow line breaks between tokens only.

    >>> print(escape_text("β/é 50% [-1.0, 2.0]"))
    $\beta$/\penalty50{}\'{e} 50\% [\mbox{-}1.0,~2.0]
    """

    def escape_token(match: re.Match[str]) -> str:
        escaped = "".join(map(_escape_character, match[0])).replace(" ", "~")
        is_followed_by_token = text[match.end() : match.end() + 1].strip()
        return escaped + r"\penalty50{}" if is_followed_by_token else escaped

    escaped = TOKEN_PATTERN.sub(escape_token, text)
    escaped = re.sub(r"(?<![\w-])-(?=\d)", r"\\mbox{-}", escaped)  # a sign stays with its number
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def wrap_text(text: str, width: float) -> list[str]:
    """Split `text` into lines of at most `width` points."""
    lines, start, end = [], 0, 0
    for token in TOKEN_PATTERN.finditer(text):
        if end > start and estimate_width(text[start : token.end()]) > width + 0.1:
            lines.append(text[start:end])
            start = token.start()
        end = token.end()
    return [*lines, text[start:end]]


def estimate_width(text: str) -> float:
    """An upper estimate, in points, for 8-point Computer Modern."""
    narrow_count = len(re.findall(r"[-.,:;' \[\]ijlft]", text))
    wide_count = len(re.findall(r"[A-Z@%&#+<>=_mw]|[^ -~]", text))
    other_count = len(text) - narrow_count - wide_count
    return 1 + 2.9 * narrow_count + 6.8 * wide_count + 2 * text.count("W") + 4.4 * other_count


def _escape_character(character: str) -> str:
    """Return the LaTeX source of `character`, or an empty string if it is unsupported."""
    if character in _SOURCES or " " <= character <= "~":
        return _SOURCES.get(character, character)
    base, *accents = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{base}}}"
    return ""
