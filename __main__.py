"""`python -m foredraft`, the same as the `foredraft` command."""

from .cli import main

if __name__ == "__main__":
    main(prog_name="foredraft")
