"""`psyolo download`: fetch a dataset."""

from collections.abc import Collection
from pathlib import Path

from psyolo.data.download import DEFAULT_MIRROR, SPLIT_COUNTS, download_split
from psyolo.errors import UserError, format_suggestion


def download_dataset(
    output_directory: str | Path, *, splits: Collection[str] = tuple(SPLIT_COUNTS), mirror: str | None = None
) -> None:
    """Download and verify VisDrone2019-DET. A split that already exists is only verified.

    Args:
        output_directory: Receives one VisDrone2019-DET-SPLIT directory per split.
        splits: Any of "train", "val" and "test-dev".
        mirror: The HTTP(S) base URL of the archives VisDrone2019-DET-SPLIT.zip, instead of DEFAULT_MIRROR.
    """
    for name in splits:
        if name not in SPLIT_COUNTS:
            raise UserError(f"VisDrone has no split '{name}'. {format_suggestion(name, SPLIT_COUNTS)}")
    for name in splits:
        download_split(Path(output_directory), name, mirror or DEFAULT_MIRROR)
