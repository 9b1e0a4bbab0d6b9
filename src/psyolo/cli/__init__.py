"""The command line: argument parsing, logging setup and terminal output."""
