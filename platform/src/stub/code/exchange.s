// The hand-off: passing an event to a Sentry worker and waiting for its reply.

// Sets this slot's bit in the request bitmap of the core in eax, and leaves the bitmap's address in rdi.
.Lnotify:
    shl eax, 12
    movabs rdi, {BITMAPS}
    add rdi, rax
    mov ecx, [rbx + {S_NUMBER}]
    lock bts [rdi + {B_WORDS}], rcx
    shr ecx, {SUMMARY_SHIFT}
    lock bts [rdi + {B_SUMMARY}], rcx
    ret

// Posts the event in al and waits for the reply. Spins for a while if a worker is spinning, then sleeps on a futex.
.Lexchange_with_sentry:
    mov [rbx + {S_KIND}], al
    host_cpu r12d
    mov [rbx + {S_CPU}], r12w
    movzx r12d, byte ptr [r15 + {G_ROUTES} + r12]
    movzx r13d, byte ptr [r15 + {G_SPINNERS} + r12]
    test r13d, r13d
    jz .Lpost_to_own_core
    mov eax, {AWAITED}
    mov ecx, {TAKEN}
    lock cmpxchg [rbx + {S_STATE}], ecx
    je 1f
    mov dword ptr [rbx + {S_STATE}], {REQUEST}
    lea eax, [r13 - 1]
    call .Lnotify
1:  rdtsc
    mov r14d, eax
1:  pause
    mov ecx, [rbx + {S_STATE}]
    and ecx, {PENDING}
    jz .Lspinner_replied
    cmp ecx, {BLOCKED}
    jne 3f
    mov eax, [r15 + {G_RUNNING_GUESTS}]
    cmp eax, [r15 + {G_MAX_GUESTS}]           // another guest may want this core
    jae .Lsleep
3:  rdtsc
    sub eax, r14d
    cmp eax, [r15 + {G_SPIN_TICKS} + 4 * rcx - 4]
    jae 2f
    cmp r13b, [r15 + {G_SPINNERS} + r12]
    je 1b
2:  cmp ecx, {REQUEST}
    jne .Lsleep
    jmp .Lcall_own_core
.Lpost_to_own_core:
    mov dword ptr [rbx + {S_STATE}], {REQUEST}
.Lcall_own_core:
    mov eax, r12d
    call .Lnotify
    xor eax, eax
    cmp [rdi + {B_ASLEEP}], eax
    je .Lyield
    xchg [rdi + {B_ASLEEP}], eax
.Lwake_worker:
    mov esi, {FUTEX_WAKE}
    mov edx, 0x7fffffff
    mov eax, {SYS_FUTEX}
    syscall
// Usually the worker has preempted this thread and replied by now. If not, a yield is cheaper than sleeping, after which
// the host may wake the thread on another core. But beside a busy thread a yield forfeits a time slice, so a slow one
// puts off the next for sixteen times as long.
.Lyield:
    cmp byte ptr [rbx + {S_KIND}], {EVENT_CALL}     // other events come as processes start and end, when others are busy
    jne .Lsleep
    mov r13d, 3
1:  mov eax, [rbx + {S_STATE}]
    and eax, {PENDING}
    jz .Lreplied
    cmp eax, {BLOCKED}
    je .Lsleep
    rdtsc
    mov r14d, eax
    shrd eax, edx, {YIELD_SHIFT}
    mov esi, eax
    mov ecx, [rdi + {B_NO_YIELD_UNTIL}]
    sub ecx, eax
    cmp ecx, {MAX_YIELD_DELAY}
    jbe .Lsleep
    mov eax, {SYS_SCHED_YIELD}
    syscall
    rdtsc
    sub eax, r14d
    cmp eax, {SLOW_YIELD_TICKS}
    jae 2f
    dec r13d
    jnz 1b
    jmp .Lsleep
2:  shr eax, {YIELD_SHIFT} - 4
    mov ecx, {MAX_YIELD_DELAY}
    cmp eax, ecx
    cmova eax, ecx
    add eax, esi
    mov [rdi + {B_NO_YIELD_UNTIL}], eax
.Lsleep:
    mov eax, [rbx + {S_STATE}]
    test eax, {PENDING}
    jz .Lreplied
    mov edx, eax
    or edx, {SLEEPING}
    lock cmpxchg [rbx + {S_STATE}], edx
    jne .Lsleep
    xor r10d, r10d
    lea rax, [rip + .Lnotify_again_after]
    cmp edx, {REQUEST} | {SLEEPING}     // another guest may have cleared this slot's request bit, so use a timeout
    cmove r10, rax
    lea rdi, [rbx + {S_STATE}]
    mov esi, {FUTEX_WAIT}
    mov eax, {SYS_FUTEX}
    syscall
    cmp dword ptr [rbx + {S_STATE}], {REQUEST} | {SLEEPING}
    jne .Lsleep
    mov eax, r12d
    call .Lnotify
    jmp .Lwake_worker
// Starts to fetch the results, and to take back the cache lines that the next request will be written in.
.Lspinner_replied:
.irp offset, {S_DATA}, {S_DATA}+64, {S_DATA}+128, {S_DATA}+192, 0, 64, 128
    prefetchw [rbx + \offset]
.endr
.Lreplied:
    ret

.balign 8
.Lnotify_again_after:
    .quad 0, 50000000
