"""What the tests of the explorer and of the report ask of a page."""

import pytest

# What a store's owner might type into a name field.
MARKUP = "<img src=x onerror=\"document.title='run'\"></title></svg><b>Café & 'Co'"


@pytest.fixture
def watched(page):
    """A page that must end with no script error, no blocked load and no call to another origin."""
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert faults == []
    assert len({tuple(url.split("/")[:3]) for url in urls}) == 1


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def background(page, scheme):
    """The page's brightness, from 0 to 255, under a light or a dark scheme."""
    page.emulate_media(color_scheme=scheme)
    return page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)")
