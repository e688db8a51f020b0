target_sources(anyverbs-nic PRIVATE
    descriptor.cpp event_pipe.cpp event_queue.cpp explain.cpp far_place.cpp fault_guard.cpp forks.cpp held.cpp
    libc_hooks.S libc_hooks.cpp reactor.cpp refusal.cpp rendezvous.cpp supervised.cpp system.cpp threads.cpp timers.cpp
    topology_holder.cpp work_causes.cpp)
