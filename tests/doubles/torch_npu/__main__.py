"""Print the kit's report for `ascend_fia` on the double.

python -m tests.doubles.torch_npu > docs/verified/ascend_fia-double.json
"""

import attnreg.kit
from attnreg_plugins.ascend_fia import attnreg_driver
from tests.doubles import torch_npu

ON_THE_DOUBLE = {"device": "ascend-910b", "driver": attnreg_driver, "thorough": True}

if __name__ == "__main__":
    with torch_npu.installed():
        print(attnreg.kit.check("ascend_fia", **ON_THE_DOUBLE).to_json())
