"""`python -m ortweld`."""

from ortweld.cli import main

if __name__ == "__main__":
    main()
