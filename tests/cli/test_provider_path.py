"""`anyverbs run` and FI_PROVIDER_PATH."""

import pytest


@pytest.mark.parametrize("before", ["", "/opt/providers"])
def test_the_provider_is_added_once_after_the_users_folders(anyverbs, libraries, before):
    if not (libraries / "libanyverbs-fi.so").exists():
        pytest.skip("the provider is not built")
    nested = ["run", "--", anyverbs.path, "run", "--", "printenv", "FI_PROVIDER_PATH"]
    found = anyverbs.output(*nested, env={"FI_PROVIDER_PATH": before}).strip().split(":")
    assert found == [*filter(None, [before]), str(libraries)]
