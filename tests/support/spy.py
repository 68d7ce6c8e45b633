"""The reference backend, keeping what it is shown."""

from attnreg import GraphSupport, Padding, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin


def spy_plugin(log, name="spy", level=GraphSupport.ALWAYS, contract=1, **support):
    """Appends `(name, hook, step, metadata)` to `log` for each call of a hook."""

    class Spy(ReferenceBackend):
        def capture(self, step):
            log.append((name, "capture", step, metadata := object()))
            return metadata

        def replay(self, metadata, step):
            log.append((name, "replay", step, metadata))

        def eager(self, step):
            log.append((name, "eager", step, self.context.workspace))

    support = {"padding": Padding.EMPTY, **support}
    return make_plugin(name, Support(level, "a spy", **support), build=Spy, contract=contract)
