"""Lists the 20 slowest tests in some of pytest's JUnit files."""

import sys
from xml.etree import ElementTree


def timed_tests(paths):
    for path in paths:
        for case in ElementTree.parse(path).iter("testcase"):
            yield float(case.get("time")), f"{case.get('classname')}::{case.get('name')}", path


if __name__ == "__main__":
    print("The 20 slowest tests:")
    for seconds, name, path in sorted(timed_tests(sys.argv[1:]), reverse=True)[:20]:
        print(f"{seconds:6.1f} s  {name}  ({path})")
