"""Whatever is passed in the wrong place, the error names the argument, and nothing that is ours alone."""

import asyncio
import inspect
import pickle
import re
from ipaddress import IPv6Address

import pytest
from harness import EVERYTHING, Link, connect_pair

import anyverbs as av
from anyverbs import cm, efa, mlx5, triggered

MODULES = [av, cm, efa, mlx5, triggered]


class Wrong:
    pass


def make_samples():
    """A good value of each class."""
    link = Link("mlx5_0")
    region = link.register(bytearray(64), EVERYTHING | av.Access.BIND_WINDOWS)
    connection, connection.peer = connect_pair(linger=0)
    table = av.AddressTable(link.domain)
    endpoint = av.Endpoint(table)
    table.insert(endpoint.address)
    datagrams = av.QueuePair(link.domain, link.sent, transport="ud")
    stream = triggered.Stream()
    pair = triggered.QueuePair(link.domain)
    tensors = connection.register({"a": bytearray(8)}, EVERYTHING)
    values = [
        *(link.device, link.domain, link.sent, link.near, link.near.address, region, region.slice(), region.remote()),
        *(connection, av.listen(), tensors, tensors.remote(), connection.start_write([]), table, endpoint),
        *(endpoint.address, av.AddressHandle(link.domain, datagrams.address), av.CompletionChannel(link.device)),
        *(av.SharedReceiveQueue(link.domain), av.MemoryPool(link.domain), av.MemoryWindow(link.domain), av.Path()),
        *(av.DeviceMemory(link.device, 64), av.ThreadDomain(link.device), av.Work.send(), av.Receive(), cm.Id()),
        *(link.run(av.Work.write(region, region.remote())), link.near.attributes.ah_attr, cm.EventChannel()),
        *(mlx5.IndirectKey(link.domain, 4), stream, pair, pair.sends, triggered.Memory(64), triggered.List()),
        *(
            triggered.Condition.EQUAL,
            IPv6Address("ff0e::1"),
            av.Access.LOCAL_WRITE,
            av.State.INIT,
            av.OperationKind.SEND,
            0,
            "",
            0.0,
            False,
            bytearray(b"x"),
        ),
    ]
    return {type(value): value for value in values}, link


def parameters_of(function):
    """Each with its name, the text of its annotation, and whether it must be given."""
    if hasattr(function, "__nb_signature__"):
        text = re.sub(r"\[[^\]]*\]", "", function.__nb_signature__[0][0].partition("(")[2].rpartition(")")[0])
        found = re.findall(r"(\w+): ([^,=]+)(=?)", text)
        return [(name, kind, not default) for name, kind, default in found]
    return [
        (name, str(parameter.annotation), parameter.default is parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def sample_for(annotation, samples):
    if annotation.startswith(("collections.abc.Sequence", "collections.abc.Iterable")):
        return []
    if annotation.startswith("collections.abc.Mapping"):
        return {"a": bytearray(8)}
    for word in re.findall(r"[\w.]+", annotation.replace("anyverbs.Local", "Slice").replace(".Buffer", ".bytearray")):
        kinds = [kind for kind in samples if kind.__name__ == word.rpartition(".")[2]]
        if kinds:
            return samples[max(kinds, key=lambda kind: kind.__module__ == word.rpartition(".")[0])]
    return lambda: None


def calls(samples):
    for module in MODULES:
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member):
                yield name, member, member
            elif inspect.isclass(member) and (member in samples or issubclass(member, av.Owner)):
                if issubclass(member, av.Owner) and member is not av.Owner:
                    yield name, member, member.__init__
                for method in dir(member):
                    function = getattr(member, method)
                    ours = inspect.isfunction(function) or hasattr(function, "__nb_signature__")
                    if ours and not method.startswith("_") and member in samples and method != "get":
                        yield f"{name}.{method}", getattr(samples[member], method), function


def test_a_value_of_the_wrong_type_is_named():
    samples, _link = make_samples()
    mistakes, count = [], 0
    for title, call, function in calls(samples):
        if not hasattr(function, "__nb_signature__") and not inspect.isfunction(function):
            continue
        parameters = parameters_of(function)
        good = {name: sample_for(kind, samples) for name, kind, needed in parameters if needed}
        good |= {"timeout": 0} if any(name == "timeout" for name, _, _ in parameters) else {}
        for name, kind, _ in parameters:
            if re.search(r"\b(object|Any)\b", kind) and "Callable" not in kind:
                continue
            for wrong in Wrong(), samples[av.Device if "Device" not in kind else av.ProtectionDomain], None:
                if (wrong is None and re.search("None|Local", kind)) or re.fullmatch(r"(<class ')?bool('>)? ?", kind):
                    continue
                try:
                    result = call(**good | {name: wrong})
                    if inspect.iscoroutine(result):
                        asyncio.run(result)
                    text = "nothing is raised"
                except (TypeError, av.InvalidArgumentError) as error:
                    text = str(error)
                except Exception as error:
                    text = repr(error).replace(name, "")
                count += 1
                if wrong is None and text == "nothing is raised":  # It has been taken for the default.
                    continue
                if not re.search(rf"\b{name}\b", text) or re.search(r"_native|incompatible|\b_[A-Z]|anyverbs\._", text):
                    mistakes.append(f"{title}({name}={type(wrong).__name__}): {text[:100]!r}")
    assert not mistakes, "\n".join(mistakes)
    assert count > 500


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (av.Access.REMOTE_READ | av.Access.LOCAL_WRITE, "Access.LOCAL_WRITE|REMOTE_READ"),
        (av.Access.NONE, "Access.NONE"),
        (mlx5.CreateFlags.ALLOW_SCATTER_TO_CQE, "CreateFlags.ALLOW_SCATTER_TO_CQE"),
        (av.Status.FLUSHED, "Status.FLUSHED"),
    ],
)
def test_flags_print_by_name(flags, text):
    assert [str(flags), repr(flags), f"{flags}", f"{flags:>60}".strip()] == [text] * 4
    assert f"{flags:#x}" == hex(flags)
    assert pickle.loads(pickle.dumps(flags)) == flags
