// Root is exempt from limits that users meet, so suites that start as root give it up.
#pragma once

namespace anyverbs::test {

// Becomes `nobody`, with at most 1,024 descriptors unless it raises that itself. Does nothing for any other user.
void become_ordinary_user();

}  // namespace anyverbs::test
