#include "support/user.hpp"

#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "support/deadline.hpp"

namespace anyverbs::test {

void become_ordinary_user() {
    constexpr uid_t nobody = 65534;
    if (geteuid() != 0) return;
    int death_signal = 0;
    must(prctl(PR_GET_PDEATHSIG, &death_signal));
    must(setgroups(0, nullptr));
    must(setgid(nobody));
    must(setuid(nobody));
    // As if that user had started it.
    must(prctl(PR_SET_DUMPABLE, 1));
    must(prctl(PR_SET_PDEATHSIG, death_signal));
    rlimit limit{};
    must(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur, 1024);
    must(setrlimit(RLIMIT_NOFILE, &limit));
}

}  // namespace anyverbs::test
