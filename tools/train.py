#!/usr/bin/env python3
"""Run `psyolo train` with this script's arguments."""

import sys

from psyolo.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
