"""The report as one page, which has no script and needs no network."""

from importlib.resources import files

from cuda_init_guard._model.report import Report
from cuda_init_guard._report.html import changes, details, lanes, remarks, tree, verdict
from cuda_init_guard._report.html.markup import Markup, tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_META = Markup(
    '<meta charset="utf-8">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_SECTIONS = (verdict, changes, lanes, tree, details, remarks)


def render(report: Report) -> str:
    style = Markup(files(__name__).joinpath("page.css").read_text(encoding="ascii"))
    title = tag("title", f"{verdict.title(report)} - cuda-init-guard")
    head = tag("head", _META, title, tag("style", style))
    body = tag("body", tag("main", *(section.draw(report) for section in _SECTIONS)))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
