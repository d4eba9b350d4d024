from tests.browser import browser, page  # noqa: F401
from tests.pages import watched  # noqa: F401
