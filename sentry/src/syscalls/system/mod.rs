//! Syscalls on system information, resource limits and scheduling.

mod bpf;
mod machine;
mod privileged;
mod resources;
mod scheduling;

const BEYOND: &str = "It would act on the host.";
const NOT_PASSED_ON: &str = "The setting is checked and kept, but the host's scheduler is not told.";

super::table::syscalls! {
    uname(Pointer) => machine::uname, Full;
    sethostname(InBytes, Int) => machine::sethostname, Full;
    setdomainname(InBytes, Int) => machine::setdomainname, Full;
    sysinfo(Pointer) => machine::sysinfo, Partial("The figures of memory may be a second old.");
    vhangup() => machine::vhangup, Full;
    getrandom(OutBytes, Size, Hex) => machine::getrandom, Full;
    getcpu(Pointer, Pointer) => machine::getcpu, Full;
    syslog(Int, Pointer, Int) => privileged::syslog.await, Partial("The log is always empty.");
    bpf(Int, Pointer, Int) => bpf::bpf, Partial("Only the device filters of cgroups, without maps, calls, loops or a stack.");
    iopl(Int) => privileged::iopl, Refused(BEYOND);
    ioperm(Hex, Size, Int) => privileged::ioperm, Refused(BEYOND);
    acct() => privileged::forbidden, Refused(BEYOND);
    reboot() => privileged::forbidden, Refused(BEYOND);
    swapon() => privileged::forbidden, Refused(BEYOND);
    swapoff() => privileged::forbidden, Refused(BEYOND);
    init_module() => privileged::forbidden, Refused(BEYOND);
    finit_module() => privileged::forbidden, Refused(BEYOND);
    delete_module() => privileged::forbidden, Refused(BEYOND);
    kexec_load() => privileged::forbidden, Refused(BEYOND);
    kexec_file_load() => privileged::forbidden, Refused(BEYOND);

    getrlimit(Int, Pointer) => resources::getrlimit, Full;
    setrlimit(Int, In(16)) => resources::setrlimit, Full;
    prlimit64(Int, Int, In(16), Pointer) => resources::prlimit64, Full;
    getrusage(Int, Pointer) => resources::getrusage, Partial("The memory of a child that ends within 0.2 s counts only if its parent is waiting for the figures.");

    sched_yield() => scheduling::sched_yield, Full;
    sched_getaffinity(Int, Size, Pointer) => scheduling::sched_getaffinity, Full;
    sched_setaffinity(Int, Size, Pointer) => scheduling::sched_setaffinity, Partial(NOT_PASSED_ON);
    sched_getscheduler(Int) => scheduling::sched_getscheduler, Full;
    sched_setscheduler(Int, Int, In(4)) => scheduling::sched_setscheduler, Partial("No real-time policies, and the host's scheduler is not told.");
    sched_getparam(Int, Pointer) => scheduling::sched_getparam, Full;
    sched_setparam(Int, In(4)) => scheduling::sched_setparam, Full;
    sched_get_priority_min(Int) => scheduling::sched_get_priority_min, Full;
    sched_get_priority_max(Int) => scheduling::sched_get_priority_max, Full;
    sched_getattr(Int, Pointer, Int, Hex) => scheduling::sched_getattr, Full;
    sched_setattr(Int, Pointer, Hex) => scheduling::sched_setattr, Partial("No real-time or deadline policies, and the host's scheduler is not told.");
    sched_rr_get_interval(Int, Pointer) => scheduling::sched_rr_get_interval, Full;
    ioprio_get(Int, Int) => scheduling::ioprio_get, Full;
    ioprio_set(Int, Int, Hex) => scheduling::ioprio_set, Partial(NOT_PASSED_ON);
    getpriority(Int, Int) => scheduling::getpriority, Full;
    setpriority(Int, Int, Int) => scheduling::setpriority, Partial(NOT_PASSED_ON);
}
