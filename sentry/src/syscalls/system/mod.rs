//! Syscalls on the machine and on a process's share of it.

mod machine;
mod resources;
mod scheduling;

const NOT_PASSED_ON: &str = "The setting is checked and kept, but the host's scheduler is not told.";

super::table::syscalls! {
    uname(Pointer) => machine::uname, Full;
    sethostname(InBytes, Int) => machine::sethostname, Full;
    setdomainname(InBytes, Int) => machine::setdomainname, Full;
    sysinfo(Pointer) => machine::sysinfo, Partial("Free memory leaves out what guests have mapped; /proc/meminfo has that.");
    vhangup() => machine::vhangup, Full;
    getrandom(OutBytes, Size, Hex) => machine::getrandom, Full;
    getcpu(Pointer, Pointer) => machine::getcpu, Full;

    getrlimit(Int, Pointer) => resources::getrlimit, Full;
    setrlimit(Int, In(16)) => resources::setrlimit, Full;
    prlimit64(Int, Int, In(16), Pointer) => resources::prlimit64, Full;
    getrusage(Int, Pointer) => resources::getrusage, Partial("Only the times are counted.");

    sched_yield() => scheduling::sched_yield, Full;
    sched_getaffinity(Int, Size, Pointer) => scheduling::sched_getaffinity, Full;
    sched_setaffinity(Int, Size, Pointer) => scheduling::sched_setaffinity, Partial(NOT_PASSED_ON);
    sched_getscheduler(Int) => scheduling::sched_getscheduler, Full;
    sched_setscheduler(Int, Int, In(4)) => scheduling::sched_setscheduler, Partial("No real-time policies, and the host's scheduler is not told.");
    sched_getparam(Int, Pointer) => scheduling::sched_getparam, Full;
    sched_setparam(Int, In(4)) => scheduling::sched_setparam, Full;
    sched_get_priority_min(Int) => scheduling::sched_get_priority_min, Full;
    sched_get_priority_max(Int) => scheduling::sched_get_priority_max, Full;
    getpriority(Int, Int) => scheduling::getpriority, Full;
    setpriority(Int, Int, Int) => scheduling::setpriority, Partial(NOT_PASSED_ON);
}
