import os
import sys


def main() -> int:
    """Nothing slow is imported before Ctrl-C can be caught."""
    try:
        from vdcores import cli

        return cli.main()
    except KeyboardInterrupt:
        os.write(2, b"vdcores: interrupted\n")
        return 130


if __name__ == "__main__":
    sys.exit(main())
