"""Templates, style and script, joined into one file."""

import base64
import hashlib
import math
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2


@cache  # it keeps the compiled templates
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,.0f}".format, percent=percent, duration=duration, isolated=isolated)
    return environment


def render(template: str, *, scripts: tuple[str, ...] = (), is_served: bool = False, **values: Any) -> bytes:
    script = "\n".join(map(_asset, scripts))
    # The page's security policy names this one script, so no class or file name could ever run as another.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = (
        _environment()
        .get_template(template)
        .render(
            style=_asset("style.css"), script=script, script_hash=script_hash, is_served=is_served, **values
        )
    )
    return page.encode(errors="backslashreplace")


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "\N{EN DASH}"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def isolated(name: str) -> str:
    """Keeps a right-to-left name from turning the arrow beside it, where there can be no <bdi>."""
    return f"\N{FIRST STRONG ISOLATE}{name}\N{POP DIRECTIONAL ISOLATE}"


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")
