//! Syscalls on clocks and timers.

mod clocks;
mod timers;

const UNADJUSTED: &str = "It only reads, and shows a clock that nothing in the sandbox synchronises.";
const HOST_CLOCK: &str = "The clocks are the host's.";

super::table::syscalls! {
    time(Pointer) => clocks::time, Full;
    gettimeofday(Pointer, Pointer) => clocks::gettimeofday, Full;
    clock_gettime(Int, Pointer) => clocks::clock_gettime, Full;
    clock_getres(Int, Pointer) => clocks::clock_getres, Full;
    clock_settime(Int, In(16)) => clocks::clock_settime, Refused(HOST_CLOCK);
    settimeofday(In(16), Pointer) => clocks::settimeofday, Refused(HOST_CLOCK);
    adjtimex(Pointer) => clocks::adjtimex, Partial(UNADJUSTED);
    clock_adjtime(Int, Pointer) => clocks::clock_adjtime, Partial(UNADJUSTED);
    nanosleep(In(16), Pointer) => clocks::nanosleep.await, Full;
    clock_nanosleep(Int, Hex, In(16), Pointer) => clocks::clock_nanosleep.await, Full;
    times(Pointer) => clocks::times, Full;

    alarm(Int) => timers::alarm, Full;
    getitimer(Int, Pointer) => timers::getitimer, Full;
    setitimer(Int, In(32), Pointer) => timers::setitimer, Full;
    timer_create(Int, In(64), Pointer) => timers::timer_create, Partial("No alarm clocks.");
    timer_settime(Int, Hex, In(32), Pointer) => timers::timer_settime, Full;
    timer_gettime(Int, Pointer) => timers::timer_gettime, Full;
    timer_getoverrun(Int) => timers::timer_getoverrun, Full;
    timer_delete(Int) => timers::timer_delete, Full;
    timerfd_create(Int, Hex) => timers::timerfd_create, Full;
    timerfd_settime(Descriptor, Hex, In(32), Pointer) => timers::timerfd_settime, Partial("Setting the host's clock cancels no timer.");
    timerfd_gettime(Descriptor, Pointer) => timers::timerfd_gettime, Full;
}
