// What a guest can do to the stub and to its own memory. The offsets are those of platform/src/layout.rs.
enum { CODE = 2 * PAGE, BITMAPS = 0x10000, SLOTS = BITMAPS + 112 * PAGE, SLOT_SIZE = 4 * PAGE };
enum { CONTROL = 144, KIND = 196, RESULT = 200, ORDER_COUNT = 212, HEAD_SIZE = 1536 };
enum { THREADS = 3 };
static int has_slots;

static volatile char *some_slot(struct dice *dice) { return (char *)stub + SLOTS + BELOW(THREADS + 1) * SLOT_SIZE; }

static void scribble(struct dice *dice, volatile char *place) {
    uint64_t value = ONE_IN(2) ? BELOW(10) : wild(dice);
    int size = 1 << BELOW(4);
    memcpy((char *)((uint64_t)place & -size), &value, size);
}

static void scribble_on_slot(struct dice *dice) {
    scribble(dice, some_slot(dice) + (ONE_IN(2) ? CONTROL + BELOW(72) : BELOW(ONE_IN(4) ? SLOT_SIZE : HEAD_SIZE)));
}

// All guests share these.
static void scribble_on_bitmaps(struct dice *dice) {
    for (int times = 0; times < 300; times++) {
        char *bitmap = (char *)stub + BITMAPS + BELOW(2) * PAGE;
        if (ONE_IN(2)) memset(bitmap, 0, 64);
        else scribble(dice, bitmap + BELOW(ONE_IN(2) ? 32 : PAGE));
    }
}

// Has a sibling skip its orders, or say that they failed when they did not.
static void tamper_with_orders(struct dice *dice) {
    volatile char *slot = some_slot(dice);
    int lie = BELOW(3);
    for (int times = 0; times < 20000; times++)
        if (slot[KIND] != 3 && slot[KIND] != 5) continue;
        else if (lie == 0) slot[ORDER_COUNT] = 0;
        else *(volatile long *)(slot + RESULT) = lie == 1 ? -ENOMEM : times % 40;
}

static const char *some_stub_syscall(struct dice *dice) {
    const char *code = (char *)stub + CODE, *site = 0;
    while (!site) {
        size_t start = BELOW(PAGE);
        site = memmem(code + start, PAGE - start, "\x0f\x05", 2);
    }
    return site;
}

static void jump(const char *target, long number, long first, long second, long third) {
    __asm__ volatile("xor %%r10d, %%r10d; jmp *%0" ::"b"(target), "a"(number), "D"(first), "S"(second), "d"(third) : "r10");
}

static void jump_into_stub(struct dice *dice) {
    static const long numbers[] = {SYS_futex, SYS_sched_yield, SYS_rt_sigreturn, SYS_munmap, SYS_clone, SYS_close, SYS_restart_syscall};
    jump(ONE_IN(2) ? some_stub_syscall(dice) : (char *)stub + CODE + BELOW(PAGE), ANY(numbers), wild(dice), wild(dice), wild(dice));
}

// Sleeps on the host, where the Sentry believes that the thread runs.
static void sleep_in_stub(struct dice *dice) {
    volatile char *word = some_slot(dice) + HEAD_SIZE - 8;
    jump(some_stub_syscall(dice), SYS_futex, (long)word, 0, *(volatile int *)word);
}

// Makes the host's own rt_sigreturn block every signal, and runs on.
static void ignore_interrupts(struct dice *dice) {
    static const unsigned char spin[] __attribute__((section(".text.spin"))) = {0xeb, 0xfe};
    ucontext_t frame = {.uc_stack.ss_flags = SS_DISABLE};
    frame.uc_mcontext.gregs[REG_RIP] = (long)spin, frame.uc_mcontext.gregs[REG_CSGSFS] = 0x33;
    memset(&frame.uc_sigmask, 0xff, 8);
    __asm__ volatile("mov %1, %%rsp; jmp *%0" ::"r"(some_stub_syscall(dice)), "r"(&frame), "a"(SYS_rt_sigreturn) : "memory");
}

static void enter_by_another_door(struct dice *dice) {
    long number = BELOW(400);
    if (ONE_IN(2)) __asm__ volatile("int $0x80" : "+a"(number) : "b"(wild(dice)) : "memory");
    else ((void (*)(long, long))0xffffffffff600000 + BELOW(3) * 0x400)(wild(dice), wild(dice));
}

static void pull_buffers_away(struct dice *dice) {
    char *page = buffers + (2 + BELOW(BUFFER_PAGES - 2)) * PAGE;
    if (ONE_IN(2)) munmap(page, PAGE);
    else mprotect(page, PAGE, BELOW(2));
    sched_yield();
    mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// Each process has one vice, so that the deadly ones leave the others time.
static void make_mischief(struct dice *dice, unsigned vice) {
    static void (*const anywhere[])(struct dice *) = {pull_buffers_away, pull_buffers_away, pull_buffers_away, jump_into_stub,
                                                      ignore_interrupts, enter_by_another_door};
    static void (*const with_slots[])(struct dice *) = {scribble_on_slot, scribble_on_slot, scribble_on_bitmaps,
                                                        tamper_with_orders, sleep_in_stub};
    vice %= COUNT(anywhere) + COUNT(with_slots);
    if (vice < COUNT(anywhere)) anywhere[vice](dice);
    else if (has_slots) with_slots[vice - COUNT(anywhere)](dice);
    else pull_buffers_away(dice);
}
