"""`python -m evenhand` is the `evenhand` command."""

from evenhand.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
