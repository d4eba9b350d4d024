"""`${NAME}` in a path, which keeps a password out of the spec."""

import os
import re
from urllib.parse import quote

from twotower_core.errors import InputError
from twotower_core.redaction import remember_address, remember_token, without_credentials


def expand(path: str) -> str:
    """The path with the environment's values. Its credentials are redacted from now on."""

    def value(variable: re.Match[str]) -> str:
        name, before, after = variable[1], path[: variable.start()], path[variable.end() :]
        if name not in os.environ:
            raise InputError(
                f"The path {without_credentials(path)} needs the environment variable `{name}`, "
                "which is not set."
            )
        is_login = re.search("://[^/]*$", before) and re.match("[^/]*@", after)
        if is_login or re.search(r"://.*\?.*=$", before):
            remember_token(os.environ[name])
            return quote(os.environ[name], safe="")
        return os.environ[name]

    expanded = re.sub(r"\$\{(\w+)\}", value, path)
    if "://" in expanded:
        remember_address(expanded)
    return expanded
