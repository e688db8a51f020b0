"""The build refuses an include that goes up a layer, or across one."""

import subprocess
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "cmake/CheckLayers.cmake"


def check(root, source, header):
    path = root / ("include" if source.startswith("anyverbs/") else "src") / source
    path.parent.mkdir(parents=True)
    path.write_text(f'#include "{header}"\n')
    return subprocess.run(["cmake", f"-DSOURCE_DIR={root}", "-P", CHECK], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("nic/memory/a.cpp", "nic/transport/b.hpp"),
        ("nic/transport/a.hpp", "nic/profiles/mlx5/b.hpp"),
        ("nic/profiles/efa/a.cpp", "nic/profiles/mlx5/b.hpp"),
        ("nic/links/shm/a.cpp", "nic/objects/b.hpp"),
        ("nic/base/a.cpp", "../cm/b.hpp"),
        ("nic/assembly/a.cpp", "abi/b.hpp"),
        ("nic/elsewhere/a.cpp", "nic/base/b.hpp"),
        ("api/a.cpp", "nic/base/b.hpp"),
        ("anyverbs/verbs/a.hpp", "anyverbs/vendors/b.hpp"),
        ("anyverbs/vendors/a.hpp", "anyverbs/connection.hpp"),
        ("anyverbs/kernel/a.hpp", "anyverbs/base/b.hpp"),
    ],
)
def test_is_refused(tmp_path, source, header):
    result = check(tmp_path, source, header)
    assert result.returncode != 0
    assert source in result.stderr


def test_a_lower_layer_is_allowed(tmp_path):
    assert check(tmp_path, "nic/links/shm/a.cpp", "nic/transport/b.hpp").returncode == 0
    assert check(tmp_path, "anyverbs/vendors/a.hpp", "anyverbs/verbs/b.hpp").returncode == 0
