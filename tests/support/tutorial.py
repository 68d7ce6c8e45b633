"""A reader of the tutorial has its plugin installed where the tests run."""


def hide_the_tutorial_s_plugin(patch, site):
    """Only the first distribution of a name counts, so this puts an empty one before it."""
    (namesake := site / "attnreg_example-0.dist-info").mkdir()
    (namesake / "METADATA").write_text("Name: attnreg-example\nVersion: 0\n")
    patch.syspath_prepend(site)
