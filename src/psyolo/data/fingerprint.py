"""Dataset fingerprints, which resuming and study reuse compare."""

from psyolo.data.split import Split


def fingerprint_splits(splits: tuple[Split, Split]) -> dict[str, str]:
    """Hash (train, val). "fingerprint" covers the annotations, and "content" the image bytes."""
    return {
        "fingerprint": "-".join(split.compute_fingerprint() for split in splits),
        "content": "-".join(split.content_fingerprint for split in splits),
    }
