"""Where the `towline` command begins."""

import sys


def main() -> None:
    if sys.argv[1:] == ["run"]:  # Nothing to parse, so a role need not keep the parser in memory.
        from app.roles import run_role, start

        start(run_role)
    else:
        from app import cli

        cli.main()


if __name__ == "__main__":
    main()
