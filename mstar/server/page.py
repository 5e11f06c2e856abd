"""The page on `/`: one document with the styles and scripts of `web/` inside, so it needs no other route."""

import base64
import functools
import hashlib
import string
from importlib.resources import files

from fastapi.responses import HTMLResponse

POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; img-src blob: data:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

SCRIPTS = ("dom.js", "api.js", "mesh.js", "fields.js", "outputs.js", "jobs.js", "prompt.js", "page.js")


def render_page() -> HTMLResponse:
    html, policy = _build()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})


@functools.cache
def _build() -> tuple[str, str]:
    """Join the scripts into one module, and return the page and a policy that lets nothing else run."""
    inline = {"style": _read("page.css"), "script": "\n".join(map(_read, SCRIPTS))}
    policy = POLICY.format_map({kind: _hash_source(text) for kind, text in inline.items()})
    return string.Template(_read("page.html")).substitute(inline), policy


def _read(name: str) -> str:
    return (files("mstar.server") / "web" / name).read_text("utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
