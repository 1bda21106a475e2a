"""Reading the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    """The contents of a TOML file in UTF-8, with any line ends, and with or without a byte order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
