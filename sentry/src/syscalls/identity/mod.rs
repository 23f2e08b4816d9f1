//! Syscalls on user ids, group ids and capabilities.

mod capabilities;
mod ids;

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
}
