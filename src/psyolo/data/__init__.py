"""Dataset readers, image decoding and caching, augmentation, and batch loading."""
