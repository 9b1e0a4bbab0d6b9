#!/usr/bin/env python3
"""Run `psyolo eval` with this script's arguments."""

import sys

from psyolo.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
