// What mlx5dv_devx_obj_create gives: a second kind of handle on a queue or a key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "nic/profiles/mlx5/devx/channels.hpp"
#include "nic/profiles/mlx5/devx/command.hpp"
#include "nic/profiles/mlx5/uar.hpp"
#include "nic/profiles/mlx5/umem.hpp"

namespace anyverbs::nic::mlx5::devx {

// An object that the program has not been given yet.
struct Discard {
    void operator()(Object* object) const noexcept { object->discard(); }
};
template <class T>
using Unfinished = std::unique_ptr<T, Discard>;

// What a creation command has made.
struct Made {
    Unfinished<Object> object;
    std::uint32_t number;
    Use<Uar> uar;
    Use<Umem> umem;  // Of a key. Rings keep their own.
};

// struct mlx5dv_devx_obj, which programs cannot look into.
struct DevxHandle {
    ibv_context* context;
};

class DevxObject final : public Exposed<DevxHandle, DevxObject>, public Object, private EventListener {
public:
    DevxObject(Context& context, Input creation, Made made);

    [[nodiscard]] Object& subject() const noexcept { return *subject_; }
    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] Input creation() const noexcept { return Input(creation_); }

    // These take the locks that they need. `counter` is an eventfd, or negative.
    void destroy_with_subject();
    void subscribe(EventChannel& channel, std::span<const std::uint16_t> types, std::uint64_t cookie, int counter);
    // With all workers. Null stands for every channel.
    void unsubscribe(const EventChannel* channel) noexcept;

private:
    void attach() override;
    void detach() noexcept override;
    void on_event(ibv_event_type event) noexcept override;
    bool on_completion() noexcept override;
    bool raise(std::uint8_t type) noexcept;

    Unfinished<Object> unfinished_;
    Object* subject_;  // Null once it has been destroyed.
    std::uint32_t number_;
    Use<Uar> uar_;
    Use<Umem> umem_;
    std::vector<std::byte> creation_;
    std::list<Subscription> subscriptions_;
};

// As mlx5dv_devx_free_uar.
void free_uar(Uar& uar);

}  // namespace anyverbs::nic::mlx5::devx
