#include "pin.hpp"

#include <nanobind/ndarray.h>

#include "gil.hpp"

namespace anyverbs::python {
namespace {

using Tensor = nb::dlpack::dltensor;

// DLManagedTensorVersioned. The older DLManagedTensor starts with its Tensor.
struct VersionedTensor {
    static constexpr std::uint64_t read_only = 1;
    static constexpr std::uint64_t copied = 2;

    std::uint32_t major;
    std::uint32_t minor;
    void* context;
    void* deleter;
    std::uint64_t flags;
    Tensor tensor;
};

void release_view(Py_buffer* view) {
    const Ref exporter(view->obj);
    PyBuffer_Release(view);
    delete view;
}

// A remote write to the pointers of an array of objects would crash the interpreter. Names of fields are in colons.
bool holds_objects(const char* format) {
    bool in_name = false;
    for (const char letter : std::string_view(format != nullptr ? format : "")) {
        if (letter == 'O' && !in_name) return true;
        in_name ^= letter == ':';
    }
    return false;
}

bool is_on_host(const Tensor& tensor) {
    const int type = tensor.device.device_type;
    return type == nb::device::cpu::value || type == nb::device::cuda_host::value ||
           type == nb::device::rocm_host::value;
}

}  // namespace

void refuse_buffer(const char* reason, nb::handle buffer) {
    call_hook("refuse_buffer", nb::make_tuple(reason, buffer));
    throw std::logic_error("refuse_buffer() must raise");
}

Pin::Pin(nb::handle buffer, Need need, Reach reach) : view_(nullptr, release_view) {
    if (!take_buffer(buffer)) take_tensor(buffer);
    if (!on_host && reach == Reach::host) refuse_buffer("accelerator", buffer);
    if (need == Need::write && !writable) refuse_buffer("read-only", buffer);
}

std::shared_ptr<Pin> Pin::lasting(nb::handle buffer, Need need, Reach reach) {
    auto pin = lend(new Pin(buffer, need, reach));
    if (!PyBytes_CheckExact(buffer.ptr()) && !PyByteArray_CheckExact(buffer.ptr())) {
        pin->storage_ = Ref(call_hook("hold_storage", nb::make_tuple(buffer, pin->on_host)));
    }
    return pin;
}

RemoteTensor Pin::describe() const {
    RemoteTensor description;
    if (const auto* tensor = static_cast<const Tensor*>(tensor_)) {
        description.type = detail::name_of_type(tensor->dtype.code, tensor->dtype.bits, tensor->dtype.lanes);
        description.shape.assign(tensor->shape, tensor->shape + tensor->ndim);
        if (tensor->strides != nullptr) description.strides.assign(tensor->strides, tensor->strides + tensor->ndim);
        return description;
    }
    for (int axis = 0; axis != view_->ndim; ++axis) {
        description.shape.push_back(view_->shape[axis]);
        if (view_->strides != nullptr && view_->itemsize != 0)
            description.strides.push_back(view_->strides[axis] / view_->itemsize);
    }
    return description;
}

bool Pin::take_buffer(nb::handle buffer) {
    if (PyObject_CheckBuffer(buffer.ptr()) == 0) return false;
    view_.reset(new Py_buffer{});
    // NumPy has no format for some types, such as dates; and some exporters serve only host memory this way.
    for (const int flags : {PyBUF_RECORDS_RO, PyBUF_STRIDED_RO}) {
        if (PyObject_GetBuffer(buffer.ptr(), view_.get(), flags) == 0) break;
        view_->obj = nullptr;
        PyErr_Clear();
    }
    if (view_->obj == nullptr) return false;
    if (!detail::is_dense(view_->shape, view_->strides, view_->ndim, view_->itemsize)) refuse_buffer("strided", buffer);
    const bool objects = view_->format != nullptr ? holds_objects(view_->format)
                                                  : call_hook("has_objects", nb::make_tuple(buffer)).is(Py_True);
    if (objects) refuse_buffer("objects", buffer);
    bytes = {view_->buf, static_cast<std::size_t>(view_->len)};
    writable = view_->readonly == 0;
    return true;
}

// The capsule is kept and never marked as used, so its own destructor gives the tensor back.
void Pin::take_tensor(nb::handle buffer) {
    capsule_ = Ref(call_hook("export_tensor", nb::make_tuple(buffer)));
    const auto open = [this](const char* name) {
        return PyCapsule_IsValid(capsule_.get(), name) != 0 ? PyCapsule_GetPointer(capsule_.get(), name) : nullptr;
    };
    const auto* tensor = static_cast<const Tensor*>(open("dltensor"));
    if (const auto* versioned = static_cast<const VersionedTensor*>(open("dltensor_versioned"));
        versioned != nullptr && versioned->major == 1) {
        if ((versioned->flags & VersionedTensor::copied) != 0) refuse_buffer("copied", buffer);
        writable = (versioned->flags & VersionedTensor::read_only) == 0;
        tensor = &versioned->tensor;
    }
    if (tensor == nullptr) refuse_buffer("capsule", buffer);

    const std::optional<MutableBytes> dense = detail::bytes_of_tensor(*tensor);
    if (!dense) refuse_buffer("strided", buffer);
    tensor_ = tensor;
    bytes = *dense;
    on_host = is_on_host(*tensor);
}

}  // namespace anyverbs::python
