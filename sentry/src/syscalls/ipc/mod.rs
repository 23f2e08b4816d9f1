//! Syscalls of System V IPC and of POSIX message queues.

mod posix;
mod system_v;

super::table::syscalls! {
    msgget(Hex, Octal) => system_v::msgget, Full;
    msgsnd(Int, Pointer, Size, Octal) => system_v::msgsnd.await, Full;
    msgrcv(Int, Pointer, Size, Long, Octal) => system_v::msgrcv.await, Full;
    msgctl(Int, Int, Pointer) => system_v::msgctl, Full;
    semget(Hex, Int, Octal) => system_v::semget, Full;
    semop(Int, InArray(6), Int) => system_v::semop.await, Full;
    semtimedop(Int, InArray(6), Int, In(16)) => system_v::semtimedop.await, Full;
    semctl(Int, Int, Int, Hex) => system_v::semctl, Full;
    shmget(Hex, Size, Octal) => system_v::shmget, Partial("No huge pages.");
    shmat(Int, Pointer, Octal) => system_v::shmat.await, Partial("A fork does not count as an attachment in the segment's times.");
    shmdt(Pointer) => system_v::shmdt.await, Full;
    shmctl(Int, Int, Pointer) => system_v::shmctl, Partial("SHM_LOCK fails with EPERM if the host has swap.");

    mq_open(Text, Flags(flag_names::<abi::file::OpenFlags>), Octal, In(64)) => posix::open, Full;
    mq_unlink(Text) => posix::unlink, Full;
    mq_timedsend(Descriptor, InBytes, Size, Int, In(16)) => posix::send.await, Full;
    mq_timedreceive(Descriptor, OutBytes, Size, Pointer, In(16)) => posix::receive.await, Full;
    mq_notify(Descriptor, In(64)) => posix::notify, Full;
    mq_getsetattr(Descriptor, In(64), Pointer) => posix::exchange_attributes, Full;
}
