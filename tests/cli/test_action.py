"""The script behind action.yml, with files in place of a runner."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Job:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.files = {name: folder / name for name in ("GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT")}
        self.base = {"PATH": os.defpath, "RUNNER_TEMP": str(folder), "TMPDIR": str(folder.parent), **self.files}
        for file in self.files.values():
            file.touch()

    def recorded(self, file):
        return dict(line.split("=", 1) for line in self.files[file].read_text().splitlines())

    def step(self, *command, **variables):
        """Runs a command as the runner would, after the steps so far."""
        folders = [*reversed(self.files["GITHUB_PATH"].read_text().splitlines()), self.base["PATH"]]
        environment = self.base | self.recorded("GITHUB_ENV") | {"PATH": ":".join(folders)} | variables
        return subprocess.run(
            command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=120, check=False
        )

    def action(self, steps="plan install activate", root=ROOT, **inputs):
        variables = {f"INPUT_{name.upper()}": str(value) for name, value in inputs.items()}
        return self.step("bash", root / ".ci/action.sh", *steps.split(), **variables)

    def use(self, **inputs):
        result = self.action(**inputs)
        assert result.returncode == 0, result.stderr


@pytest.fixture
def job(tmp_path):
    yield Job(tmp_path / "the job")
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def installed(build, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("action") / "anyverbs-linux"
    subprocess.run(["cmake", "--install", build, "--strip", "--prefix", prefix], check=True, capture_output=True)
    return prefix


@pytest.fixture(scope="module")
def archive(installed):
    path = installed.with_name("anyverbs $(false).tar.gz")
    with tarfile.open(path, "w:gz", compresslevel=1) as file:
        file.add(installed, installed.name)
    return path


@pytest.fixture
def client(build):
    return build / "tests/cli/first-device-plain"


def test_later_steps_find_the_command_and_the_api(job, archive, client):
    job.base["CMAKE_PREFIX_PATH"] = "/opt/theirs"
    job.use(package=archive)
    prefix = job.recorded("GITHUB_OUTPUT")["prefix"]
    assert job.step("anyverbs", "run", "--", client).stdout == "any_0\n"
    assert job.step("pkg-config", "--exists", "anyverbs").returncode == 0
    assert job.recorded("GITHUB_ENV")["CMAKE_PREFIX_PATH"] == f"{prefix}:/opt/theirs"
    assert "LD_PRELOAD" not in job.recorded("GITHUB_ENV")


def test_preload_needs_no_launcher(job, archive, client):
    job.use(package=archive, preload="true", nic="mlx5,efa", link="ethernet", fabric=f"named-{os.getpid()}")
    assert job.step(client).stdout == "mlx5_0\n"
    assert job.step("cat", "/sys/class/infiniband/mlx5_0/ports/1/link_layer").stdout == "Ethernet\n"
    assert job.recorded("GITHUB_OUTPUT")["fabric"] == f"named-{os.getpid()}"
    assert {"PATH", "PWD", "SHLVL", "_"} & job.recorded("GITHUB_ENV").keys() == set()


def test_each_job_has_its_own_fabric(job, archive, tmp_path):
    jobs = [job, Job(tmp_path / "another")]
    for each in jobs:
        each.use(package=archive)
    assert len({each.recorded("GITHUB_ENV")["ANYVERBS_FABRIC"] for each in jobs}) == 2


def test_wheel(job, installed, client, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "python"], check=True)
    job.base["PATH"] = f"{tmp_path}/python/bin:{os.defpath}"
    wheel = tmp_path / "anyverbs-0-py3-none-any.whl"
    texts = {
        "METADATA": "Metadata-Version: 2.1\nName: anyverbs\nVersion: 0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nanyverbs = anyverbs.__main__:main\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as file:
        for path in (installed / "bin/anyverbs", *installed.glob("lib/anyverbs/*")):
            file.write(path, "anyverbs" / path.relative_to(installed))
        file.writestr("anyverbs/__init__.py", "print('imported')")
        for name, text in texts.items():
            file.writestr(f"anyverbs-0.dist-info/{name}", text)
    job.use(package=wheel)
    assert job.step("python3", "-c", "import anyverbs").stdout == "imported\n"
    assert job.step("anyverbs", "run", "--", client, PYTHONPATH="").stdout == "any_0\n"


def test_restored_build_is_not_built_again(job, installed, client):
    job.use(steps="plan")
    prefix = job.recorded("GITHUB_OUTPUT")["prefix"]
    shutil.copytree(installed, prefix)
    result = job.action("install activate")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "any_0")
    assert job.step("anyverbs", "run", "--", client).stdout == "any_0\n"


def test_cache_key_follows_the_sources_and_not_their_place(job, tmp_path):
    def key(place, text):
        root = tmp_path / place
        for folder in (".ci", "cmake", "include", "src"):
            (root / folder).mkdir(parents=True)
        shutil.copy(ROOT / ".ci/action.sh", root / ".ci")
        (root / "CMakeLists.txt").touch()
        (root / "src/one.cpp").write_text(text)
        job.use(steps="plan", root=root)
        return job.recorded("GITHUB_OUTPUT")["cache-key"]

    assert key("first", "same") == key("second", "same") != key("third", "changed")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"package": "absent.whl"}, "'absent.whl', which is not a file"),
        ({"package": "anyverbs.deb"}, "name a .tar.gz archive or a .whl wheel"),
        ({"package": "empty.tar.gz"}, "cannot be unpacked"),
        ({"package": "sources.tar.gz"}, "has no bin/anyverbs"),
        ({"preload": "maybe"}, "preload cannot be 'maybe': use true or false"),
        ({"nic": "mlx4"}, "cannot be 'mlx4': use generic, mlx5 or efa"),
        ({"fabric": "one\nOTHER=two"}, "cannot be 'one OTHER=two'"),
    ],
)
def test_bad_input_is_explained(job, archive, inputs, message):
    (job.folder / "empty.tar.gz").touch()
    with tarfile.open(job.folder / "sources.tar.gz", "w:gz") as file:
        file.add(ROOT / "LICENSE", "anyverbs/LICENSE")
    result = job.action(**{"package": archive} | inputs)
    assert result.returncode == 1
    assert message in result.stderr.partition("::error")[2]
    assert {"ANYVERBS_FABRIC", "OTHER"} & job.recorded("GITHUB_ENV").keys() == set()


def test_inputs_reach_the_script_only_through_the_environment():
    text = (ROOT / "action.yml").read_text()
    commands = re.findall(r"(?m)^ +run: (.*)", text)
    assert commands == [f'bash "$GITHUB_ACTION_PATH/.ci/action.sh" {step}' for step in ("plan", "install", "activate")]
    used = set(re.findall(r"INPUT_[A-Z]+", (ROOT / ".ci/action.sh").read_text()))
    assert set(re.findall(r"(INPUT_[A-Z]+): ", text)) == used
