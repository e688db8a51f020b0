// Python's buffers as memory for the device.
#pragma once

#include <memory>

#include "boundary.hpp"

namespace anyverbs::python {

// Holds the memory of a buffer-protocol or DLPack object in place. Throws unless it is dense.
class Pin {
public:
    enum class Need { read, write };
    enum class Reach { host, anywhere };

    Pin(nb::handle buffer, Need need, Reach reach = Reach::host);

    // For memory that is used after this call returns, when its owner could resize it or give it other storage.
    static std::shared_ptr<Pin> lasting(nb::handle buffer, Need need, Reach reach = Reach::host);

    // Its shape and strides, and its type if it came by DLPack.
    [[nodiscard]] RemoteTensor describe() const;

    MutableBytes bytes;
    bool writable = true;
    bool on_host = true;

private:
    bool take_buffer(nb::handle buffer);
    void take_tensor(nb::handle buffer);

    const void* tensor_ = nullptr;  // In the capsule.
    Ref storage_;
    Ref capsule_;
    std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> view_;
};

// Raises the error that anyverbs._buffers has for `reason`.
[[noreturn]] void refuse_buffer(const char* reason, nb::handle buffer);

}  // namespace anyverbs::python
