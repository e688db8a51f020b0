"""Options, variables and the messages for mistakes."""

import re
import shutil

import pytest


def test_help_has_examples_and_every_variable(anyverbs):
    assert "anyverbs run -- ib_send_lat 127.0.0.1" in anyverbs.output("--help")
    text = anyverbs.output("run", "--help")
    for option in ("fabric", "nic", "link", "direct-copy", "explain"):
        assert f"--{option}" in text
        assert f"ANYVERBS_{option.upper().replace('-', '_')}" in text


def test_help_lists_each_subcommand(anyverbs):
    listed = re.findall(r"(?m)^  (\w+)  +[A-Z]", anyverbs.output("--help"))
    assert listed == ["run", "ssh", "fault", "top", "devices", "doctor", "bench", "completion"]


@pytest.mark.parametrize("subcommand", [(), ("run",), ("top",), ("bench",)], ids="".join)
def test_help_is_also_a_word(anyverbs, subcommand):
    assert anyverbs.output("help", *subcommand) == anyverbs.output(*subcommand, "--help")


def test_bench_gets_its_arguments_untouched_or_is_reported_missing(anyverbs, tmp_path):
    (tmp_path / "bin").mkdir()
    anyverbs.path = shutil.copy(anyverbs.path, tmp_path / "bin")
    program = tmp_path / "lib/anyverbs/anyverbs-bench"
    result = anyverbs("bench")
    assert (result.returncode, result.stdout) == (1, "")
    assert "the benchmark is not installed" in result.stderr
    assert str(program) in result.stderr

    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexit 3\n')
    program.chmod(0o755)
    words = ["--help", "--version", "--fabric", "a/b", "", "--", "run", "two words"]
    result = anyverbs("Bench", *words)
    assert (result.returncode, result.stdout.splitlines()) == (3, words)


def test_version(anyverbs):
    assert re.fullmatch(r"anyverbs \d+\.\d+\.\d+\n", anyverbs.output("--version"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a subcommand"),
        ("docter", "Did you mean 'doctor'?"),
        ("ib_send_lat", "anyverbs run -- ib_send_lat"),
        ("run", "give a command"),
        ("run --link ib --", "give a command"),
        ("run --fabrik a -- true", "Did you mean '--fabric'?"),
        ("run --lnk=ib true", "Did you mean '--link'?"),
        ("run -x true", "unknown option '-x'"),
        ("run --link", "--link"),
        ("run --fabric --explain true", "--fabric needs a value before '--explain'"),
        ("run --counters /no/such/file true", "--counters cannot be '/no/such/file'"),
        ("version", "anyverbs --version"),
        ("help run true", "unexpected argument 'true'"),
        ("help nope", "unknown subcommand 'nope'"),
        ("run --explain all -- true", "write --explain=all"),
        ("run --chaos late-work true", "write --chaos=late-work, with the equals sign"),
        ("run --chaos -no-grace,-late-work -- true", "write --chaos=-no-grace,-late-work,"),
        ("run --chaos=late-work, no-grace true", "Leave out the space after it"),
        ("run --chaos=late-wrk true", "Did you mean 'late-work'?"),
        ("run --explain --quiet true", "not both"),
        ("run --net lo --link ib true", "--net needs the link layer ethernet"),
        ("-- true", "anyverbs run --"),
        ("run --link -- true", "--link"),
        ("--explain run true", "--explain goes after the subcommand"),
        ("run --link ethrnet true", "Did you mean 'ethernet'?"),
        ("run --nic mlx4 true", "--nic cannot be 'mlx4': use generic"),
        ("run --nic generic, true", "--nic cannot be 'generic,'"),
        ("run" + " --nic generic" * 9 + " true", "9 devices; use at most 8"),
        ("run --fabric a/b true", "--fabric cannot be 'a/b'"),
        (f"run --fabric {'a' * 49} true", "1 to 48"),
        ("run --direct-copy maybe true", "on, no-ptracer or off"),
        (f"run --seed {2**64} true", "from 0 to 2^64 - 1"),
        ("run --pcap -- true", "--pcap needs a value before '--'.\nSee 'anyverbs run --help'"),
        ("tpo", "Did you mean 'top'?"),
        ("top --jsn", "Did you mean '--json'?"),
        ("top --fabric a/b", "--fabric cannot be 'a/b'"),
        ("top --nic efa", "--nic is not an option of top"),
        ("devices --once", "--once is not an option of devices"),
        ("devices --pcap traffic.pcap", "--pcap is not an option of devices"),
        ("devices --direct-copy=off", "--direct-copy is not an option of devices"),
        ("doctor --check", "--check is not an option of doctor"),
        ("completion", "SHELL is required"),
        ("completion fish", "no completion for 'fish': use bash or zsh"),
        ("devices all", "unexpected argument 'all'"),
    ],
)
def test_mistake_is_explained(anyverbs, line, message):
    result = anyverbs(*line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("option", ["--pcap", "--report", "--counters"])
def test_dash_is_no_output_file(anyverbs, tmp_path, option):
    result = anyverbs("run", option, "-", "true", cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert f"{option} cannot be '-': name a file" in result.stderr


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("--allow 192.0.2.0/24", "--allow has no effect without --net"),
        ("--ignore leak", "--ignore has no effect without --check"),
        ("--suppress /dev/null", "--suppress has no effect without --check"),
        ("--check=off --report /dev/null", "--check cannot turn the checks off"),
        ("--reorder --nic mlx5", "--reorder has no effect without --nic efa"),
        ("--seed 7 --fault drop,nth=2", "--seed has no effect without"),
        ("--nic efa --link ethernet", "--link has no effect on EFA"),
        ("--net lo --nic mlx5,efa,generic", "--net has no effect on any_0:"),
        ("--chaos=late-work --chaos=SRD_order", "--chaos=srd-order has no effect without --nic efa"),
        ("--nic efa --chaos=early-data", "--chaos=early-data has no effect on EFA"),
        ("--nic efa --chaos=read-order", "--chaos=read-order has no effect on EFA"),
        ("--nic efa --fault reject", "--fault 'reject' has no effect: EFA has no connection manager"),
        ("--nic efa,mlx5 --fault drop,op=atomic,device=efa_0", "has no effect: EFA has no atomics"),
        ("--fault duplicate,op=write", "has no effect: only UD"),
        ("--fault reorder,op=read", "has no effect: only SRD"),
    ],
)
def test_option_that_can_have_no_effect_says_so(anyverbs, line, warning):
    result = anyverbs("run", *line.split(), "true")
    assert result.returncode == 0
    assert warning in result.stderr.splitlines()[0]


@pytest.mark.parametrize(
    "line",
    [
        "--net lo --allow 127.0.0.0/8 --nic efa,mlx5 --link ethernet --reorder --seed 7",
        "--report /dev/null --ignore leak --suppress /dev/null",
        "--chaos --seed 7",
        "--chaos=srd-order,late-work --chaos=-srd-order",
        "--nic efa --fault reorder,op=write --seed 7",
    ],
)
def test_option_that_has_an_effect_does_not(anyverbs, line):
    assert "no effect" not in anyverbs("run", *line.split(), "true").stderr


def test_idle_variable_is_pointed_out_by_the_outermost_run(anyverbs):
    result = anyverbs("run", anyverbs.path, "run", "true", env={"ANYVERBS_IGNORE": "leak"})
    assert result.stderr == "anyverbs: ANYVERBS_IGNORE has no effect without --check.\n"


@pytest.mark.parametrize(
    ("options", "has_srd_order", "is_on"),
    [
        (["--chaos=srd-order", "--chaos=late-work"], True, True),
        (["--chaos=late-work , Srd_Order"], True, True),
        (["--chaos=srd-order", "--chaos=-srd-order"], False, False),
        (["--chaos=-srd-order"], False, True),
        (["--chaos=srd-order", "--chaos=off"], False, False),
    ],
)
def test_lists_of_liberties_add_up(anyverbs, options, has_srd_order, is_on):
    said = anyverbs("run", *options, "false").stderr
    assert ("srd-order has no effect" in said, "the run has failed" in said) == (has_srd_order, is_on)


def test_mistyped_variable_is_pointed_out(anyverbs):
    result = anyverbs("run", "true", env={"ANYVERBS_CHEK": "1", "ANYVERBS_BACKEND": "software"})
    assert (result.returncode, result.stderr.count("\n")) == (0, 1)
    assert "ANYVERBS_CHEK has no effect. Did you mean 'CHECK'?" in result.stderr


@pytest.mark.parametrize("subcommand", ["devices", "doctor"])
def test_output_that_cannot_be_written_is_a_failure(anyverbs, subcommand):
    command = f'"$0" {subcommand} >/dev/full'
    result = anyverbs("run", "sh", "-c", command, anyverbs.path)
    assert result.returncode == 1
    assert "cannot write the output" in result.stderr


@pytest.mark.parametrize("name", ["FABRIC", "NIC", "LINK", "DIRECT_COPY", "REORDER", "SEED", "EXPLAIN"])
def test_bad_variable_stops_the_program_from_starting(anyverbs, name):
    result = anyverbs("run", "echo", "started", env={f"ANYVERBS_{name}": "?"})
    assert (result.returncode, result.stdout) == (2, "")
    assert f"ANYVERBS_{name} cannot be '?'" in result.stderr


@pytest.mark.parametrize(
    ("line", "variable", "value"),
    [
        (f"--fabric {'A_.-9' * 9}abc", "FABRIC", "A_.-9" * 9 + "abc"),
        ("--fabric first --FABRIC=last", "FABRIC", "last"),
        ("--nic generic --nic GENERIC,generic", "NIC", "generic,GENERIC,generic"),
        ("--direct-copy No_Ptracer", "DIRECT_COPY", "No_Ptracer"),
        ("--nic efa --reorder --seed 0xFF", "SEED", "0xFF"),
        ("--explain", "EXPLAIN", "true"),
        ("--explain=off", "EXPLAIN", "off"),
    ],
)
def test_option_overrides_its_variable(anyverbs, line, variable, value):
    name = f"ANYVERBS_{variable}"
    assert anyverbs.output("run", *line.split(), "printenv", name, env={name: "?"}) == value + "\n"


@pytest.mark.parametrize(
    ("spelling", "layer"),
    [("ib", "InfiniBand"), ("InfiniBand", "InfiniBand"), ("ETH", "Ethernet"), ("RoCE", "Ethernet"), ("", "InfiniBand")],
)
def test_link_spellings(anyverbs, spelling, layer):
    assert f"port 1  {layer}, active" in anyverbs.output("devices", env={"ANYVERBS_LINK": spelling})


def test_devices_lists_each_nic(anyverbs):
    assert anyverbs.output("devices", "--nic", "generic,generic").splitlines()[4:] == [
        "any_1",
        "  GUID    02616e7900000002",
        "  port 1  InfiniBand, active, LID 2",
        "  GID 0   fe80::261:6e79:0:2",
    ]
