// Runs the parts of a test in real processes. Fork before opening a device: only the forking thread lives on in a
// child, and the sanitizers refuse to start another there.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#include "support/deadline.hpp"

namespace anyverbs::test {

// The name of the device to test, from TEST_DEVICE. Empty for the first.
std::string chosen_device();

class Descriptor {
public:
    explicit Descriptor(int number = -1) : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    ~Descriptor();
    [[nodiscard]] int get() const { return number_; }

private:
    int number_;
};

// One end of a socket pair. Every call gives up when the other end closes or stays silent.
class Channel {
public:
    Channel() = default;
    static std::pair<Channel, Channel> pair();

    template <class T>
    void tell(const T& value, Here here = Here()) {
        static_assert(std::is_trivially_copyable_v<T>);
        put(&value, sizeof value, here);
    }
    template <class T>
    T hear(Here here = Here()) {
        T value{};
        get(&value, sizeof value, here);
        return value;
    }
    template <class T>
    T exchange(const T& mine, Here here = Here()) {
        tell(mine, here);
        return hear<T>(here);
    }
    void barrier(Here here = Here()) { exchange('.', here); }
    [[nodiscard]] bool has_news() const;

private:
    explicit Channel(int socket) : socket_(socket) {}
    void put(const void* data, std::size_t size, Here here);
    void get(void* data, std::size_t size, Here here);

    Descriptor socket_;
};

using Part = std::function<void(Channel&)>;

// Where a child runs, seen from its parent, when the suite has two hosts (see hosts.hpp).
enum class Host : std::uint8_t { other, same };

// A forked process that plays `part`, with a channel to its parent. Its failed expectations, exceptions, crashes and
// sanitizer reports fail the test when it is joined. It never outlives its parent.
class Child {
public:
    explicit Child(const Part& part) : Child(Host::other, part) {}
    Child(Host host, const Part& part);
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child();

    Channel& channel() { return channel_; }
    [[nodiscard]] pid_t pid() const { return pid_; }
    void join(std::chrono::milliseconds limit = 3 * patience());

    // Each returns once the signal has taken effect on every thread.
    void kill();
    void stop() const;
    void resume() const;

private:
    pid_t pid_;
    Channel channel_;
};

// Both parts run in children, joined by a channel, so the caller never loads a device.
void in_two_processes(const Part& first, const Part& second);
void in_a_process(const std::function<void()>& part);

}  // namespace anyverbs::test
