"""Print the kit's report for a backend's SM10x path on the double.

python -m tests.doubles.flashinfer trtllm > docs/verified/trtllm-double.json
"""

import sys

from tests.doubles.flashinfer import check

if __name__ == "__main__":
    print(check(sys.argv[1], "b200", thorough=True).to_json())
