"""Reading the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    """The contents of a TOML file in UTF-8, or in UTF-16 with a byte order mark, as Windows PowerShell writes it."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
