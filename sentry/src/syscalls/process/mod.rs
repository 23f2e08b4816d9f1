//! Syscalls that create, replace, end, wait for and synchronise tasks.

mod clone;
mod exec;
mod futex;
mod ids;
mod inspect;
mod layout;
mod membarrier;
mod prctl;
mod ptrace;
mod seccomp;
mod thread;
mod wait;

use abi::process::{CloneFlags, WaitFlags};

super::arguments::flag_arguments!(CloneFlags, WaitFlags);

const NO_TIME: &str = "No time namespaces.";

super::table::syscalls! {
    fork() => clone::fork.await, Full;
    vfork() => clone::vfork.await, Full;
    clone(Flags(flag_names::<CloneFlags>), Pointer, Pointer, Pointer, Pointer) => clone::clone.await, Full;
    clone3(InArray(1), Size) => clone::clone3.await, Partial("No time namespaces or chosen ids.");
    unshare(Flags(flag_names::<CloneFlags>)) => clone::unshare, Partial(NO_TIME);
    setns(Descriptor, Flags(flag_names::<CloneFlags>)) => clone::setns, Partial(NO_TIME);
    execve(Text, TextList, Pointer) => exec::execve.await, Partial("No 32-bit programs.");
    execveat(Descriptor, Text, TextList, Pointer, Hex) => exec::execveat.await, Partial("No 32-bit programs.");
    exit(Int) => thread::exit, Full;
    exit_group(Int) => thread::exit_group, Full;
    wait4(Int, Pointer, Flags(flag_names::<WaitFlags>), Pointer) => wait::wait4.await, Full;
    waitid(Int, Int, Pointer, Flags(flag_names::<WaitFlags>), Pointer) => wait::waitid.await, Full;
    pidfd_open(Int, Hex) => wait::pidfd_open, Full;
    pidfd_getfd(Descriptor, Int, Hex) => wait::pidfd_getfd, Full;

    getpid() => ids::getpid, Full;
    gettid() => ids::gettid, Full;
    getppid() => ids::getppid, Full;
    getpgrp() => ids::getpgrp, Full;
    getpgid(Int) => ids::getpgid, Full;
    setpgid(Int, Int) => ids::setpgid, Full;
    getsid(Int) => ids::getsid, Full;
    setsid() => ids::setsid, Full;

    set_tid_address(Pointer) => thread::set_tid_address, Full;
    set_robust_list(Pointer, Size) => thread::set_robust_list, Full;
    get_robust_list(Int, Pointer, Pointer) => thread::get_robust_list, Full;
    arch_prctl(Hex, Pointer) => thread::arch_prctl, Partial("No AMX, shadow stacks or CPUID faulting.");
    personality(Hex) => thread::personality, Partial("Only ADDR_NO_RANDOMIZE and STICKY_TIMEOUTS have an effect.");
    prctl(Int, Hex, Hex, Hex, Hex) => prctl::prctl.await, Partial("Nothing that tunes the host, such as turning off the time-stamp counter. /proc/self/exe cannot be changed.");
    seccomp(Int, Hex, Pointer) => seccomp::seccomp, Full;
    ptrace(Int, Int, Hex, Hex) => ptrace::ptrace.await, Partial("No hardware breakpoints or watchpoints.");
    process_vm_readv(Int, InArray(16), Size, InArray(16), Size, Hex) => inspect::process_vm_readv, Full;
    process_vm_writev(Int, InArray(16), Size, InArray(16), Size, Hex) => inspect::process_vm_writev, Full;
    kcmp(Int, Int, Int, Int, Int) => inspect::kcmp, Partial("No epoll targets.");
    futex(Pointer, Hex, Int, In(16), Pointer, Hex) => futex::futex.await, Partial("Priority-inheriting locks work, but change no priority.");
    futex_waitv(InArray(24), Int, Hex, In(16), Int) => futex::futex_waitv.await, Full;
    futex_wait(Pointer, Hex, Hex, Hex, In(16), Int) => futex::futex_wait.await, Full;
    futex_wake(Pointer, Hex, Int, Hex) => futex::futex_wake, Full;
    futex_requeue(In(48), Hex, Int, Int) => futex::futex_requeue, Full;
    membarrier(Hex, Hex) => membarrier::membarrier.await, Partial("No restartable sequences.");
}
