// What the machine has, as sysfs tells it.
#pragma once

#include <string>
#include <vector>

namespace anyverbs::kit {

struct Card {
    std::string name;
    std::string profile;  // The one that imitates it: generic, mlx5 or efa.
    std::string link;     // infiniband or ethernet.
    std::string description;
    bool is_active = false;  // Its first port, which the tests use.
};

std::vector<Card> find_cards();
std::string describe_machine();

// Raises this process's limits as far as it may, for its children.
void raise_limits();

}  // namespace anyverbs::kit
