"""Declares that the package's present source gives the same results as the last release.

For maintainers. Run it after a change that alters no result, or that raised the `version` of every component
whose results it alters. Do not run it after an experimental edit: the edit would be served the old results.
With `--check` it writes nothing, and exits with 1 if any module differs from the recorded code.
"""

import argparse
import sys
from pathlib import Path

from gcdbench.core.package_code import PackageCode

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--check", action="store_true", help="only list the modules that differ")
only_check = parser.parse_args().check

code = PackageCode(Path(__file__).resolve().parents[1] / "gcdbench")
print(f"{len(code.edited)} modules differ from the recorded code.", *sorted(code.edited), sep="\n  ")
if not only_check:
    code.record_as_released()
    print("They are now recorded as released.")
elif code.edited:
    sys.exit(f"Stored runs that depend on them would be repeated. See `python {sys.argv[0]} --help`.")
