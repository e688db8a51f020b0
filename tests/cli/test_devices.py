"""`anyverbs devices --json`."""

import json


def listed(anyverbs, *options):
    return json.loads(anyverbs.output("devices", "--json", *options))


def test_json_has_what_the_text_has(anyverbs):
    options = ["--nic", "mlx5,efa", "--link", "ethernet"]
    found, text = listed(anyverbs, *options), anyverbs.output("devices", *options)
    assert (found["host"], [device["name"] for device in found["devices"]]) == (None, ["mlx5_0", "efa_0"])
    lines = []
    for device in found["devices"]:
        [port] = device["ports"]
        lines += [device["name"], f"  GUID    {device['guid']}"]
        lines.append(f"  port {port['port']}  {port['link_layer']}, {port['state']}, LID {port['lid']}")
        for gid in port["gids"]:
            lines.append(f"  GID {gid['index']}   {gid['gid']}" + (f" ({gid['type']})" if gid["type"] else ""))
    assert lines == text.splitlines()


def test_each_simulated_host_has_its_own_devices(anyverbs):
    found = [listed(anyverbs, "--host", host) for host in ("0", "host5")]
    assert [each["host"] for each in found] == ["host0", "host5"]
    devices = [each["devices"][0] for each in (*found, listed(anyverbs))]
    assert len({device["guid"] for device in devices}) == len({device["ports"][0]["lid"] for device in devices}) == 3
