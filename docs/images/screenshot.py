"""Photograph the top of a run folder's report, for the manual.

curlora report runs/quick && python docs/images/screenshot.py runs/quick docs/images/report.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH = 1120


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        page.goto((arguments.folder / "report.html").resolve().as_uri())
        end = page.locator("#findings").bounding_box()["y"] - 16
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": end}
        page.screenshot(path=arguments.picture, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
