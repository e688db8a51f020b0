import array
import ctypes
import gc
import mmap
import weakref
from unittest.mock import Mock, call

import numpy as np
import pytest
from harness import EVERYTHING

import anyverbs as av
from anyverbs import Access, Receive, Work


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class OldProducer:
    """Four bfloat16 values, 8 bytes into its memory, through DLPack as it was before 1.0."""

    def __init__(self, device_type=1, address=None):
        self.memory = ctypes.create_string_buffer(16)
        shape = (ctypes.c_int64 * 2)(2, 2)
        self.tensor = Tensor(address or ctypes.addressof(self.memory), (device_type, 0), 2, (4, 16), 1, shape, None, 8)

    def __dlpack__(self, stream=None):
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return make(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(self.tensor), b"dltensor", None)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "buffer",
    [
        bytearray(8),
        memoryview(bytearray(12))[2:10],
        array.array("i", [0, 0]),
        mmap.mmap(-1, 8),
        (ctypes.c_char * 8)(),
        np.zeros((2, 2), np.float16),
        np.zeros((2, 4), np.uint8, order="F"),
        np.zeros((), np.float64),
        np.zeros(1, "datetime64[s]"),
        np.zeros(1, [("Oh", "i4"), ("O", "i4")]),
        OnlyDLPack(np.zeros((2, 1, 2), np.int16)),
        OnlyDLPack(np.zeros((2, 4), np.uint8).T),
        OnlyDLPack(np.zeros((3, 8), np.bool_)[1]),
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_a_write_lands_in_the_object_itself(link, buffer):
    region = link.register(buffer, Access.REMOTE_WRITE)
    link.run(Work.write(link.register(b"\1\0\1\1\0\0\1\0"), region.remote()))
    held = getattr(buffer, "array", buffer)
    assert region.size == 8
    assert (held.tobytes("A") if isinstance(held, np.ndarray) else bytes(held)) == b"\1\0\1\1\0\0\1\0"


def test_an_old_dlpack_producer_with_an_offset(link):
    producer = OldProducer()
    region = link.register(producer, Access.REMOTE_WRITE)
    link.run(Work.write(link.register(b"bfloat16"), region.remote()))
    assert (region.size, producer.memory.raw) == (8, bytes(8) + b"bfloat16")


class Unwilling:
    def __dlpack__(self, **options):
        raise BufferError("use detach()")


class Broken:
    def __dlpack__(self, **options):
        return 42


@pytest.mark.parametrize(
    ("buffer", "words"),
    [
        (np.zeros(8)[::2], "strided.*ascontiguousarray"),
        (np.zeros(8)[::-1], "strided"),
        (memoryview(bytearray(8))[::2], "strided"),
        (OnlyDLPack(np.zeros((4, 4))[:, :2]), "strided"),
        (b"12345678", "bytes is read-only.*bytearray"),
        (read_only(np.zeros(8)), "read-only"),
        (OnlyDLPack(read_only(np.zeros(8))), "read-only"),
        (np.array([None]), "Python objects"),
        (np.zeros(1, [("when", "datetime64[s]"), ("what", "O")]), "Python objects"),
        (OldProducer(device_type=2, address=1 << 60), r"GPU.*tensor\.cpu"),
        (Unwilling(), r"use detach\(\)"),
        (Broken(), "no unused DLPack capsule"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_memory_is_refused_with_a_remedy(link, connections, buffer, words):
    with pytest.raises(av.UnusableBufferError, match=words):
        link.register(buffer, EVERYTHING)
    with pytest.raises(BufferError, match=words):
        connections[0].receive_into(buffer)


def test_what_is_no_buffer(link):
    with pytest.raises(TypeError, match=r"not str\. Encode it"):
        link.register("text")
    with pytest.raises(TypeError, match="not NoneType"):
        link.register(None)


def test_a_read_only_region_is_a_source_but_no_destination(link):
    region = link.register(b"constant", Access.REMOTE_READ)
    assert region.memory.readonly
    for make in (Receive, lambda into: Work.read(into, region.remote())):
        with pytest.raises(av.UnusableBufferError, match=r"read-only.*LOCAL_WRITE"):
            make(region.slice())
    copy = link.register(bytearray(8))
    link.run(Work.read(copy, region.remote()))
    assert copy.memory == b"constant"


def test_views_name_parts_of_a_region(link):
    matrix = np.arange(12).reshape(3, 4)
    region = link.register(matrix, EVERYTHING)
    link.run(Work.write(region.slice_of(matrix[2]), region.remote_of(matrix[0])))
    assert matrix[0].tolist() == [8, 9, 10, 11]
    with pytest.raises(av.InvalidArgumentError, match="not inside"):
        region.slice_of(matrix[1].copy())


def test_a_registered_buffer_cannot_move(link):
    buffer = bytearray(8)
    with link.register(buffer), pytest.raises(BufferError):
        buffer.extend(bytes(1 << 20))
    buffer.extend(b"free again")


def test_a_dlpack_tensor_is_held_exactly_as_long_as_its_region(link):
    values = np.zeros(8)
    alive, region = weakref.ref(values), link.register(OnlyDLPack(values))
    del values
    gc.collect()
    assert alive() is not None
    region.close()
    assert alive() is None


def test_a_view_outlives_its_region(link):
    with av.MemoryRegion.allocate(link.domain, 4096) as region, av.MemoryPool(link.domain) as pool:
        views = [np.frombuffer(region.memory, np.uint8), np.frombuffer(pool.allocate(64).memory, np.uint8)]
        views[1][:] = 1
        pool.allocate(64).memory[:] = bytes(64)
    views[0][:] = 2
    assert [int(view.sum()) for view in views] == [8192, 64]


@pytest.mark.parametrize("view", [lambda values: values, lambda values: values[2:], memoryview])
def test_numpy_cannot_resize_what_is_registered(link, view):
    values = np.zeros(8)
    for hold in link.register, lambda buffer: Work.send(buffer, inline=True):
        held = hold(view(values))
        with pytest.raises(ValueError, match="cannot resize"):
            values.resize(1 << 20, refcheck=False)
        del held
    values.resize(16, refcheck=False)
    assert values.size == 16


class Storage:
    """As torch's: it has memory and perhaps the right to resize it. A slice keeps the storage, but not its memory."""

    def __init__(self, memory=None):
        self.memory, self.address, self.resizable = memory, 0 if memory is None else memory.ctypes.data, True

    def __getitem__(self, _):
        view = Storage()
        view.memory, view.address, view.resizable = self, self.address, False
        return view

    def _swap_data_ptr_(self, other):
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def data_ptr(self):
        return self.address

    def nbytes(self):
        return 16

    def is_shared(self):
        return False


class Replaceable(OldProducer):
    """As torch's tensor, whose DLPack capsule holds neither its storage nor that one's memory."""

    def __init__(self):
        super().__init__()
        self.storage = Storage(np.zeros(16, np.uint8))
        self.tensor.data = self.storage.address

    def untyped_storage(self):
        return self.storage


@pytest.mark.parametrize(
    "replace",
    [
        lambda tensor: setattr(tensor, "storage", Storage()),
        lambda tensor: tensor.storage._swap_data_ptr_(Storage(np.zeros(16, np.uint8))),
    ],
    ids=["another storage", "other memory"],
)
def test_a_tensors_memory_lives_until_its_last_region_is_closed(link, replace):
    tensor = Replaceable()
    alive = weakref.ref(tensor.storage.memory)
    first, second = link.register(tensor), link.register(tensor)
    first.close()
    replace(tensor)
    assert alive() is not None
    second.close()
    assert alive() is None


def test_shared_storage_is_exported_so_that_it_cannot_be_resized(link):
    tensor = Replaceable()
    memory, tensor.storage.is_shared, tensor.new_empty = tensor.storage.memory, lambda: True, Mock()
    link.register(tensor)
    assert tensor.new_empty.mock_calls[-2:] == [call().byte().set_(tensor.storage), call().byte().set_().numpy()]
    assert tensor.storage.memory is memory


def test_a_tensor_gets_its_memory_back(link):
    tensor = Replaceable()
    before = dict(vars(tensor.storage))
    link.register(tensor).close()
    assert all(vars(tensor.storage)[name] is value for name, value in before.items())


def test_what_the_cpu_cannot_read_is_not_inlined():
    domain = av.ProtectionDomain(av.Device("mlx5_0"))
    on_device = av.MemoryRegion.on_device(domain, av.DeviceMemory(domain.device, 64))
    key = av.mlx5.IndirectKey(domain, 4)
    key.list([av.MemoryRegion(domain, bytearray(8))], Access.NONE)
    for source in on_device, [on_device.slice(8, 8)], key.slice():
        with pytest.raises(av.UnusableBufferError, match="Leave inline=True out"):
            Work.send(source, inline=True)
