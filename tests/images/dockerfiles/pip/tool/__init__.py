import os
import sys


def main() -> None:
    print(sys.prefix, sorted(os.listdir("tests")))
