"""`python -m shardencode.launch` is `shardencode launch`."""

import sys

from shardencode.cli import console

if __name__ == "__main__":
    console(["launch", *sys.argv[1:]])
