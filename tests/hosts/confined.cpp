// Runs a command under a seccomp filter that denies namespaces, mounts and the like, as containers do.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <vector>

int main(int argc, char** argv) {
    constexpr unsigned denied = SECCOMP_RET_ERRNO | EPERM;
    constexpr unsigned namespaces =
        CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC;
    std::vector<sock_filter> steps{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    const auto answer = [&](unsigned call, unsigned result) {
        steps.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
        steps.push_back(BPF_STMT(BPF_RET | BPF_K, result));
    };
    for (const unsigned call : {SYS_unshare, SYS_setns, SYS_mount, SYS_chroot, SYS_sethostname, SYS_ptrace,
                                SYS_process_vm_readv, SYS_process_vm_writev, SYS_bpf})
        answer(call, denied);
    answer(SYS_clone3, SECCOMP_RET_ERRNO | ENOSYS);  // Its flags cannot be seen.
    steps.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3));
    steps.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)));
    steps.push_back(BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, namespaces, 0, 1));
    steps.push_back(BPF_STMT(BPF_RET | BPF_K, denied));
    steps.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));

    const sock_fprog filter{static_cast<unsigned short>(steps.size()), steps.data()};
    if (argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        execvp(argv[1], argv + 1);
    std::perror("confined");
    return 127;
}
