//! Syscalls on signals.

mod receive;
mod send;

super::table::syscalls! {
    rt_sigaction(SignalNumber, In(32), Pointer, Size) => receive::rt_sigaction, Full;
    rt_sigprocmask(Int, In(8), Pointer, Size) => receive::rt_sigprocmask, Full;
    rt_sigpending(Pointer, Size) => receive::rt_sigpending, Full;
    rt_sigsuspend(In(8), Size) => receive::rt_sigsuspend.await, Full;
    rt_sigtimedwait(In(8), Pointer, In(16), Size) => receive::rt_sigtimedwait.await, Full;
    rt_sigreturn() => receive::rt_sigreturn.await, Full;
    sigaltstack(In(24), Pointer) => receive::sigaltstack, Full;
    pause() => receive::pause.await, Full;
    signalfd(Descriptor, In(8), Size) => receive::signalfd, Full;
    signalfd4(Descriptor, In(8), Size, Hex) => receive::signalfd4, Full;

    kill(Int, SignalNumber) => send::kill, Full;
    tkill(Int, SignalNumber) => send::tkill, Full;
    tgkill(Int, Int, SignalNumber) => send::tgkill, Full;
    rt_sigqueueinfo(Int, SignalNumber, In(128)) => send::rt_sigqueueinfo, Full;
    rt_tgsigqueueinfo(Int, Int, SignalNumber, In(128)) => send::rt_tgsigqueueinfo, Full;
    pidfd_send_signal(Descriptor, SignalNumber, In(128), Hex) => send::pidfd_send_signal, Full;
}
