// Keeps posted work alive until the device has finished with it.
#pragma once

#include <vector>

#include "owner.hpp"

namespace anyverbs::python {

// What a Work and a Receive have in common.
struct Request {
    Ref id;
    std::vector<Link> needs;
    // Unregistered bytes to inline, and the lists that the C++ request points to.
    std::vector<std::shared_ptr<const void>> kept;

    int traverse(visitproc visit, void* argument) const;
};

// The requests of one queue. The device knows each by a tag: the number of the ledger, a stamp, and a place in the
// ledger. The stamp tells a completion that was left behind by a closed or reset queue from one of the place's new
// work.
class Ledger {
public:
    using Tag = std::uint64_t;
    // Unsignalled work is finished when later work of its send queue is.
    enum class Ending { by_itself, with_earlier, with_later };

    Ledger();
    Ledger(const Ledger&) = delete;
    ~Ledger();

    Tag enter(PyObject* object, const Request& request, Ending ending);
    // Undoes enter(), latest first. The caller holds the request too.
    void withdraw(Tag tag);
    // Releases a request, and the unsignalled ones before it. Returns its id, if it is still known.
    static Ref settle(Tag tag);
    // None if it has been released.
    static Any id_of(Tag tag);
    [[nodiscard]] std::vector<Tag> tags() const;
    // For a queue that has dropped its work.
    void release_all();

    int traverse(visitproc visit, void* argument) const;

private:
    struct Entry {
        Tag tag = 0;
        Tag earlier = 0;
        Ref object;
        const Request* request = nullptr;
    };

    static Ledger* holder_of(Tag tag);
    static Entry take(Tag tag);
    static void release(Entry entry);

    std::uint32_t number_;
    std::vector<Entry> entries_;
    std::vector<std::uint32_t> free_;
    Tag unsignaled_ = 0;
};

}  // namespace anyverbs::python
