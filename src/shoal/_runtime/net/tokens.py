"""The cluster's secret: how a user gives it, and the private files that hold it."""

import os

from shoal._support.textfiles import read_text
from shoal.exceptions import AuthenticationError

TOKEN_FILE_VARIABLE = "SHOAL_TOKEN_FILE"
RAY_TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
RAY_TOKEN_FILE = "~/.ray/auth_token"
TOKEN_IN_VARIABLE = f"${RAY_TOKEN_VARIABLE}"
"""Stands in place of a token file's path when that variable holds the token itself."""

_RAY_PATH_VARIABLE = "RAY_AUTH_TOKEN_PATH"
_RAY_MODE_VARIABLE = "RAY_AUTH_MODE"
_SHORTEST, _LONGEST = 16, 4096


def given_token_file() -> str:
    """Where the environment says that the token is, for `read_token`. Empty if it does not say."""
    if path := os.environ.get(TOKEN_FILE_VARIABLE):
        return os.path.abspath(path)
    if os.environ.get(RAY_TOKEN_VARIABLE):
        return TOKEN_IN_VARIABLE
    if path := os.environ.get(_RAY_PATH_VARIABLE):
        if not os.path.exists(path):
            raise AuthenticationError(f"{_RAY_PATH_VARIABLE} names {path}, which does not exist")
        return os.path.abspath(path)
    return ""


def rays_token_file() -> str:
    """The file in which Ray keeps a user's token. Empty if there is none that Ray would read."""
    path = os.path.expanduser(RAY_TOKEN_FILE)
    is_disabled = os.environ.get(_RAY_MODE_VARIABLE, "").lower() == "disabled"
    return path if os.path.isfile(path) and not is_disabled else ""


def token_file_for_head(is_ray_command: bool = False) -> str:
    """The token that a new head is to have. If this is empty, the head makes one."""
    asks_for_rays = is_ray_command or os.environ.get(_RAY_MODE_VARIABLE, "").lower() == "token"
    return given_token_file() or (rays_token_file() if asks_for_rays else "")


def token_exists(path: str) -> bool:
    return path == TOKEN_IN_VARIABLE or os.path.exists(path)


def write_token(path: str, token: bytes | None = None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(fd, "wb") as file:
        file.write((token or os.urandom(32).hex().encode()) + b"\n")


def read_token(path: str) -> bytes:
    try:
        is_variable = path == TOKEN_IN_VARIABLE
        text = os.environ.get(RAY_TOKEN_VARIABLE, "") if is_variable else read_text(path, _LONGEST)
    except ValueError as error:
        raise AuthenticationError(f"The token file is not usable. {error}") from None
    token = text.strip().encode()
    if not _SHORTEST <= len(token) <= _LONGEST:
        limit = f"at least {_SHORTEST}" if len(token) < _SHORTEST else f"at most {_LONGEST}"
        raise AuthenticationError(
            f"The token in {path} has {len(token)} characters, and needs {limit}"
        )
    return token
