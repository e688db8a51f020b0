// The software NIC of this process: puts the core, its profiles, links and hooks together, and runs them.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "nic/assembly/guest/guest.hpp"
#include "nic/assembly/interface_watch.hpp"
#include "nic/assembly/nic_thread.hpp"
#include "nic/cm/manager.hpp"
#include "nic/cm/wire_agent.hpp"
#include "nic/inspect/status.hpp"
#include "nic/links/roce/neighbour.hpp"
#include "nic/links/roce/udp_medium.hpp"
#include "nic/links/shm/node.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {

class Nic final : private Host {
public:
    // Makes it on first use. It is never destroyed, since threads may outlive exit(). Refuses bad settings.
    static Nic& obtain();
    // For the hooks of libc, which exist only once it does, and which must not wait for it to be made.
    static Nic& existing() noexcept { return *instance; }
    // Changes the default devices. False if it is too late.
    static bool offer_all_profiles() noexcept;

    Context& open(Device& device);
    // Destroys what the program left in the context. Closing the last one stops the links and the thread.
    void close(Context& context);
    // Refuses while anything is on the present one. No other thread may be making such a thing.
    void join_fabric(std::string_view name);
    // For the end of the process, which may have interrupted this very thread inside a lock. Then it does nothing.
    void with_all_at_exit(const std::function<void()>& action) noexcept;

    Core core;
    Registry registry{core};
    cm::Manager connections;
    // What --net asks of the system. A simulation may replace them.
    decltype(&roce::find_neighbour) find_neighbour = roce::find_neighbour;
    std::function<roce::SeatedMedium(Worker&)> open_medium = roce::open_udp_medium;

private:
    explicit Nic(settings::Settings chosen);
    virtual ~Nic();

    void start() override;
    void connect(Worker& worker) override;
    void join_ethernet() override;
    void finish_unmappings() noexcept override;
    void keep_thread_running() noexcept override { thread_.outrank_caller(); }
    void follow_interface() noexcept override;
    void follow_topology() noexcept override;
    std::uint8_t reach(const settings::Interface& interface, const ibv_gid& host) override {
        return find_neighbour(interface, host);
    }

    [[nodiscard]] shm::NodeChoice open_wire();
    std::unique_ptr<cm::Transport> make_cm_transport(cm::Receiver& receiver);
    void stop() noexcept;
    void after_fork_child() noexcept;
    void finish_at_exit() noexcept;

    static inline Nic* instance = nullptr;

    std::mutex lifecycle_;  // Taken before the core's locks. Keeps an open from meeting a half-stopped core.
    std::optional<Exclusive> forking_;
    cm::WireAgent agent_{core};
    InterfaceWatch interface_watch_{registry};
    std::unique_ptr<shm::Node> node_;
    CountReporter counts_{core};
    std::unique_ptr<StatusServer> status_;
    NicThread thread_{core};
};

}  // namespace anyverbs::nic
