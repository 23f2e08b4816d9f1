//! Syscalls on user ids, group ids and capabilities.

mod capabilities;
mod ids;
mod landlock;

const NO_LABELS: &str = "No security module gives a process a label.";

super::table::syscalls! {
    getuid() => ids::getuid, Full;
    geteuid() => ids::geteuid, Full;
    getgid() => ids::getgid, Full;
    getegid() => ids::getegid, Full;
    getresuid(Pointer, Pointer, Pointer) => ids::getresuid, Full;
    getresgid(Pointer, Pointer, Pointer) => ids::getresgid, Full;
    setuid(Int) => ids::setuid, Full;
    setgid(Int) => ids::setgid, Full;
    setreuid(Int, Int) => ids::setreuid, Full;
    setregid(Int, Int) => ids::setregid, Full;
    setresuid(Int, Int, Int) => ids::setresuid, Full;
    setresgid(Int, Int, Int) => ids::setresgid, Full;
    setfsuid(Int) => ids::setfsuid, Full;
    setfsgid(Int) => ids::setfsgid, Full;
    getgroups(Int, Pointer) => ids::getgroups, Full;
    setgroups(Int, Pointer) => ids::setgroups, Full;
    capget(In(8), Pointer) => capabilities::capget, Full;
    capset(In(8), Pointer) => capabilities::capset, Full;

    landlock_create_ruleset(InArray(1), Size, Hex) => landlock::create_ruleset, Full;
    landlock_add_rule(Descriptor, Int, In(16), Hex) => landlock::add_rule, Full;
    landlock_restrict_self(Descriptor, Hex) => landlock::restrict_self, Full;
    lsm_list_modules(Pointer, In(4), Hex) => landlock::list_modules, Full;
    lsm_get_self_attr(Int) => landlock::self_attribute, Refused(NO_LABELS);
    lsm_set_self_attr(Int) => landlock::self_attribute, Refused(NO_LABELS);
}
