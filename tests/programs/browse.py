"""Opens pages from disk in Chromium, and prints as JSON what each did and how it is laid out.

Usage: browse.py CHROMIUM PAGE...  Each page's screenshots are left beside it.
"""

import json
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

VIEWS = {"light": (1200, "light"), "dark": (1200, "dark"), "narrow": (360, "light")}
MEASURE = Path(__file__).with_name("measure.js").read_text()
OPEN_ALL = "document.querySelectorAll('details').forEach(details => details.open = true)"


def visit(browser, path):
    page = browser.new_page()
    seen = {"requests": [], "dialogs": [], "console": [], "views": {}}
    page.on("request", lambda request: seen["requests"].append(request.url))
    page.on("dialog", lambda dialog: (seen["dialogs"].append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: seen["console"].append(message.text))
    page.goto(path.as_uri())
    for state in ("", "opened "):
        for name, (width, scheme) in VIEWS.items():
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(color_scheme=scheme)
            seen["views"][state + name] = page.evaluate(MEASURE)
            if not state:
                page.screenshot(path=path.with_suffix(f".{name}.png"))
        page.evaluate(OPEN_ALL)
    page.close()
    return seen


with sync_playwright() as playwright:
    chromium = playwright.chromium.launch(
        executable_path=sys.argv[1], args=["--disable-gpu", "--disable-quic"]
    )
    print(json.dumps({name: visit(chromium, Path(name).resolve()) for name in sys.argv[2:]}))
