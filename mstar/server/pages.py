"""Pages for a browser, from the files in `web/`.

Each is one document with its styles and scripts inside, so it needs no other route and no prefix.
"""

import base64
import hashlib

import jinja2
from fastapi.responses import HTMLResponse
from markupsafe import Markup

POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; img-src blob: data:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

_LOADER = jinja2.PackageLoader("mstar.server", "web")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Page:
    """`NAME.html` and `NAME.css`, with `scripts` joined into one module. The browser runs nothing else."""

    def __init__(self, name: str, *scripts: str) -> None:
        self._template = _TEMPLATES.get_template(f"{name}.html")
        self._inline = {
            "style": _joined("base.css", f"{name}.css"),
            "script": _joined("dom.js", "api.js", *scripts),
        }
        policy = POLICY.format_map({kind: _hash_source(text) for kind, text in self._inline.items()})
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    def response(self, **context: object) -> HTMLResponse:
        return HTMLResponse(self._template.render(self._inline | context), headers=self._headers)


def _joined(*names: str) -> Markup:
    return Markup("\n".join(_LOADER.get_source(_TEMPLATES, name)[0] for name in names))


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
