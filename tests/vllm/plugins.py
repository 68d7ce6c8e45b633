"""Outside backends of contract 1, each with a demand that vLLM does not meet by itself."""

from attnreg import CacheLayout, GraphSupport, Support
from tests.support.plugins import WritesAsItAttends, make_plugin

FUSED = make_plugin("fused", Support(GraphSupport.ALWAYS, priority=-1000), build=WritesAsItAttends)
LARGE_PAGES = make_plugin("large", Support(priority=-1000, page_sizes=(128,)), features=("fp8_kv",))
CONTIGUOUS = make_plugin(
    "contiguous", Support(GraphSupport.ALWAYS, layout=CacheLayout.CONTIGUOUS, priority=1000)
)
