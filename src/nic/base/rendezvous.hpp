// How the processes of one user and fabric meet: abstract Unix sockets, which the kernel removes with their owner.
// Every socket is non-blocking, keeps message boundaries and closes on exec.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

// The effective user at the first call. A device stays usable after setuid, so a process counts as that user's as well
// as the present one's.
uid_t first_user() noexcept;
// Root's proof that it has been root, for peers that it meets after setuid. These two need the control lock.
void wear_badge() noexcept;
// False if it had none.
bool drop_badge() noexcept;

class Rendezvous {
public:
    explicit Rendezvous(std::string_view fabric);

    // Claims a name and listens on it. Empty if the name is taken.
    [[nodiscard]] Descriptor claim(std::string_view name) const;
    // Empty if no process of this user has claimed the name. Never waits for the owner.
    [[nodiscard]] Descriptor connect(std::string_view name) const;
    // Empty if no process of this user is waiting.
    [[nodiscard]] static Descriptor accept(const Descriptor& listener);

    // A name that only says "I am here", for as long as the result lives.
    [[nodiscard]] Descriptor mark(std::string_view name) const;
    [[nodiscard]] bool is_marked(std::string_view name) const;

    // A name that takes datagrams. Empty if it is taken.
    [[nodiscard]] Descriptor open_mailbox(std::string_view name) const;
    // False if nobody has the name. A full mailbox loses the mail.
    [[nodiscard]] bool post(std::string_view name, std::span<const std::byte> mail) const;
    // Returns its length: zero if there is none, or if another user sent it.
    static std::size_t take_mail(const Descriptor& mailbox, std::span<std::byte> mail) noexcept;

private:
    std::string fabric_;
    std::string prefix_;
};

// Zero if the peer is outside our PID namespace.
pid_t peer_pid(const Descriptor& socket) noexcept;

inline constexpr std::size_t max_files_in_message = 3;

// False if the socket is full, its peer is gone, or the user has too many descriptors in flight (ETOOMANYREFS).
bool send_message(const Descriptor& socket, const void* message, std::size_t length,
                  std::initializer_list<int> files = {}) noexcept;

enum class Received : std::uint8_t { message, nothing, closed };

// Fills `message`, with zeros after a shorter one. An entry of `files` stays empty if it was not sent, or did not fit
// under the descriptor limit.
Received receive_message(const Descriptor& socket, void* message, std::size_t length,
                         std::span<Descriptor> files = {}) noexcept;

}  // namespace anyverbs::nic
