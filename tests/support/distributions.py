"""Making a distribution look installed, without pip."""


def write_distribution(site, name, entry_points=""):
    (record := site / f"{name}-1.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(entry_points)


def hide_the_tutorial_s_plugin(patch, site):
    """Its reader has it installed. Only the first of a name counts, so an empty one goes first."""
    write_distribution(site, "attnreg_example")
    patch.syspath_prepend(site)
