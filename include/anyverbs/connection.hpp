// A reliable connection with messages and one-sided operations, and nothing to post or poll by hand.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "anyverbs/connection/batch.hpp"
#include "anyverbs/verbs/cm.hpp"

namespace anyverbs {

struct ConnectionOptions {
    // send() waits while this many bytes of large messages are on their way. One message may be of any size.
    std::size_t send_buffer = std::size_t{16} << 20;
    // A side that waits to send takes in up to this many bytes meanwhile, so that both can send before either receives.
    std::size_t receive_buffer = std::size_t{64} << 20;
    // How long closing waits for what was sent to arrive.
    Timeout linger = std::chrono::seconds(10);
    // The names of up to 8 devices. The first is joined to the peer's first, and so on, and each such pair is a rail.
    // By default there is one rail, on the device that the address leads to.
    std::vector<std::string> devices{};
    // A peer that has died or is cut off is noticed within this time. At least 0.1 seconds, or `forever`.
    Timeout peer_timeout = std::chrono::seconds(10);
};

// Operations are numbered from 1 as they are started, and finish in that order.
using Ticket = std::uint64_t;

// How much a connection had started and sent at some moment.
struct Mark {
    Ticket operations = 0;
    std::uint64_t messages = 0;
    std::uint64_t long_messages = 0;
};

// Any threads may call it at once, except to close it. While the program makes no call, one thread of the library keeps
// all its connections going.
//
// When the connection has ended, messages that had arrived can still be received. Every other call throws: EPIPE if
// either side closed it, ECONNRESET if the peer went away without, or EIO if an operation failed. By then the device
// has finished with the memory of every operation.
class Connection : public Owner<rdma_cm_id> {
public:
    // Copies a message of any size, and returns when it is on its way. A timeout means that none of it was sent.
    void send(Bytes message, Timeout timeout = forever) {
        if (!try_send(message, timeout)) detail::throw_timeout("Connection::send");
    }
    bool try_send(Bytes message, Timeout timeout = no_wait);

    // Sends registered memory, with no copy above 8 KiB. It returns when that may be used again. A timeout stops
    // nothing.
    void send(const Slice& message, Timeout timeout = forever) { wait(start(Work::send(message)), timeout); }

    // A timeout consumes nothing.
    std::vector<std::byte> receive(Timeout timeout = forever);
    std::optional<std::vector<std::byte>> try_receive(Timeout timeout = no_wait);
    // Returns the size. A message that does not fit is EMSGSIZE, and stays.
    std::size_t receive_into(MutableBytes buffer, Timeout timeout = forever);
    // The size of the next message, once it can be received without waiting.
    std::optional<std::size_t> try_peek(Timeout timeout = no_wait);

    // A buffer's descriptor, as a message. Any other message is EBADMSG, and stays.
    void send(const RemoteBuffer& buffer, Timeout timeout = forever) { send(buffer.serialize(), timeout); }
    RemoteBuffer receive_remote(Timeout timeout = forever);
    // The same for a description of tensors.
    void send(const RemoteTensors& tensors, Timeout timeout = forever) { send(tensors.serialize(), timeout); }
    RemoteTensors receive_remote_tensors(Timeout timeout = forever);

    // Another owner of the domain to register memory in. All connections on the same devices share it.
    [[nodiscard]] ProtectionDomain domain() const;
    // The devices of the rails that still work.
    [[nodiscard]] std::vector<std::string> devices() const;

    // These return when the operation has finished. After a timeout it goes on, and flush() waits for it.
    void write(const Slice& from, const RemoteBuffer& to, Timeout timeout = forever) {
        wait(start(Work::write(from, to)), timeout);
    }
    void read(const Slice& into, const RemoteBuffer& from, Timeout timeout = forever) {
        wait(start(Work::read(into, from)), timeout);
    }
    // A region, unlike a slice, may have 4 GiB or more.
    void write(const MemoryRegion& from, const RemoteBuffer& to, Timeout timeout = forever) {
        write(Batch(from, to), timeout);
    }
    void read(const MemoryRegion& into, const RemoteBuffer& from, Timeout timeout = forever) {
        read(Batch(into, from), timeout);
    }
    void write(Batch batch, Timeout timeout = forever) { wait(start_write(std::move(batch)), timeout); }
    void read(Batch batch, Timeout timeout = forever) { wait(start_read(std::move(batch)), timeout); }
    // These return the old value. To have it even after a timeout, use start().
    std::uint64_t fetch_add(const RemoteBuffer& word, std::uint64_t addend, Timeout timeout = forever);
    std::uint64_t compare_swap(const RemoteBuffer& word, std::uint64_t expected, std::uint64_t desired,
                               Timeout timeout = forever);

    // These never wait. A message that is sent later arrives after a write's data.
    Ticket start_write(Batch batch);
    Ticket start_read(Batch batch);
    // A write, read, atomic or send of one slice.
    Ticket start(const Work& work);
    void wait(Ticket ticket, Timeout timeout = forever) {
        if (!try_wait(ticket, timeout)) detail::throw_timeout("Connection::wait");
    }
    bool try_wait(Ticket ticket, Timeout timeout = no_wait);
    // The last operation whose memory the device is known to have finished with, whether it succeeded or not.
    [[nodiscard]] Ticket finished() const;

    // Waits until every earlier operation has finished and every earlier message is in the peer's memory.
    void flush(Timeout timeout = forever) {
        if (!try_flush(timeout)) detail::throw_timeout("Connection::flush");
    }
    bool try_flush(Timeout timeout = no_wait) { return try_flush(mark(), timeout); }
    // To ask again and again while others keep sending, take a mark first. What comes after it is not waited for.
    [[nodiscard]] Mark mark() const;
    bool try_flush(const Mark& mark, Timeout timeout = no_wait);

    // Flushes for up to `linger`, and ends it. False if something that was started or sent may not have arrived,
    // which it also says on standard error unless a call has thrown that already. The destructor does the same, and
    // exit() flushes a connection that is never destroyed.
    bool close() noexcept;

    // After start_connect(): whether the connection is made. Throws if it cannot be.
    bool try_establish(Timeout timeout = no_wait);
    // Ends the connection without lingering, and wakes the threads that wait on it. It gives the peer's device up to 2
    // seconds to take the news.
    void disconnect();
    // False once it is known to have ended.
    [[nodiscard]] bool is_connected() const;

    // For event loops. When try_ calls have failed, call arm(). If it returns true, sleep until descriptor() is
    // readable. If it returns false, something has happened since the last arm(): first try all of them again.
    [[nodiscard]] bool arm();
    [[nodiscard]] int descriptor() const;

    [[nodiscard]] SocketAddress local_address() const;
    [[nodiscard]] SocketAddress peer_address() const;
};

// Waits on a port, and gives a Connection for each peer that connects. listen() makes one.
class Listener : public Owner<rdma_cm_id> {
public:
    Connection accept(Timeout timeout = forever);
    std::optional<Connection> try_accept(Timeout timeout = no_wait);
    // Readable while a request waits.
    [[nodiscard]] int descriptor() const;
    [[nodiscard]] SocketAddress local_address() const;
};

// An empty host is every IPv4 address, and port 0 is any free port.
Listener listen(std::string_view host, std::uint16_t port, const ConnectionOptions& options = {});

// Returns when the peer has accepted. An empty host is this machine. Throws ECONNREFUSED if nobody listens.
Connection connect(std::string_view host, std::uint16_t port, Timeout timeout = forever,
                   const ConnectionOptions& options = {});
// Returns at once. Connection::try_establish() does the rest.
Connection start_connect(std::string_view host, std::uint16_t port, const ConnectionOptions& options = {});

}  // namespace anyverbs
