"""Labels in a file beside each image, such as 1.txt, 1.cls or 1.json beside 1.jpg."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.base import printable
from winnow.data_pipelines.sources.sheet import Sheet, from_records, plain_name
from winnow.data_pipelines.sources.table_files import parse_json

SUFFIXES = (".cls", ".json", ".txt", ".label")  # likeliest first


def read(root: Path, pairs: Sequence[tuple[str, str]]) -> Sheet:
    """A table of pairs of an image and its file, which all have one suffix."""

    def records() -> Iterator[dict[str, Any]]:
        for image, file in pairs:
            yield {"path": printable(image.removeprefix(f"{root}/")), **_fields(Path(file))}

    return from_records(f"{root}/**/*{Path(pairs[0][1]).suffix}", enumerate(records(), 1))


def _fields(file: Path) -> dict[str, Any]:
    if file.suffix.lower() == ".json":
        content = parse_json(str(file), file.read_bytes())
        if not isinstance(content, dict):
            return {"label": content}
        return {name: value for name, value in content.items() if plain_name(name) not in ("path", "key")}
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise WinnowError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    if "\n" in text or re.fullmatch(r"[-\d.]+([ ,\t]+[-\d.]+)+", text):
        raise WinnowError(f"{file} holds several lines or numbers, and Winnow takes one label an image.")
    # A .txt may as well be a caption, so its name makes no claim.
    return {"text" if file.suffix.lower() == ".txt" else "label": text}
