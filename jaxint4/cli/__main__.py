"""`python -m jaxint4.cli`."""

from jaxint4.cli import main

if __name__ == "__main__":
    main()
