"""The package's namespace."""

import thundernna_ext


def test_dir_lists_exactly_the_public_names():
    assert dir(thundernna_ext) == sorted(thundernna_ext.__all__)
    assert all(hasattr(thundernna_ext, name) for name in dir(thundernna_ext))
