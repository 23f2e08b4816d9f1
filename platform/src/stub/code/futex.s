// Yields, short sleeps and waits for a private futex, and the wakes that end those: see backend/seccomp/futex.rs.
// Throughout, r13 is the futex's address, r14 the first slot, and r9 how many nanoseconds to sleep. If the call's
// timeout is a duration, r12 is one more than that, and otherwise 0.

.Lfast_path_yield:
    cmp dword ptr [rbx + {S_FUTEX_SALT}], 0
    je .Lmiss
    syscall
    xor eax, eax
    jmp .Lanswer

.Lfast_path_clock_nanosleep:
    cmp dword ptr [rbx + {R_RDI}], {CLOCK_MONOTONIC}     // or the wall clock, which is the same for a duration
    ja .Lmiss
    mov rsi, [rbx + {R_RDX}]
    mov eax, [rbx + {R_RSI}]
    or rax, [rbx + {R_R10}]
    jmp 1f
.Lfast_path_nanosleep:
    mov rsi, [rbx + {R_RDI}]
    mov rax, [rbx + {R_RSI}]
1:  test rax, rax                       // the stub cannot tell how much of the time is left
    jnz .Lmiss
    cmp eax, [rbx + {S_FUTEX_SALT}]
    je .Lmiss
    call .Lread_timespec
    jc .Lmiss
    lea rax, [r9 - 1]
    cmp rax, {MAX_STUB_WAIT_NANOS}
    jae .Lmiss
    mov r13d, {NO_FUTEX}
    lea r12, [r9 + 1]
    call .Lbegin_wait
    jc .Lmiss
    call .Lsleep_in_stub
    call .Lend_wait
    xor eax, eax
    cmp r8d, -{ETIMEDOUT}
    jne .Lmiss
.Lanswer_after_sleep:
    lock inc dword ptr [rbx + {S_FUTEX_SLEEPS}]
.Lanswer:
    mov [rbx + {S_RESULT}], rax
    clc
    ret

.Lfast_path_futex:
    mov r12d, [rbx + {S_FUTEX_SALT}]
    test r12d, r12d
    jz .Lmiss
    mov r13, [rbx + {R_RDI}]
    test r13b, 3
    jnz .Lmiss
    movabs rdx, {GUEST_TOP} - 1
    lea rax, [r13 - 1]
    cmp rax, rdx
    jae .Lmiss
    mov r8d, [rbx + {R_RSI}]
    cmp r8d, {FUTEX_WAKE} | {FUTEX_PRIVATE_FLAG}
    je .Lfutex_wake
    mov rsi, [rbx + {R_R10}]
    xor r12d, r12d
    cmp r8d, {FUTEX_WAIT} | {FUTEX_PRIVATE_FLAG}
    jne 1f
    test rsi, rsi
    jz 2f
    call .Lread_timespec
    jc .Lmiss
    lea r12, [r9 + 1]
    cmp r9, {MAX_STUB_WAIT_NANOS}
    ja 2f
    jmp .Lfutex_wait
1:  mov ecx, r8d
    and ecx, ~{FUTEX_CLOCK_REALTIME}
    cmp ecx, {FUTEX_WAIT_BITSET} | {FUTEX_PRIVATE_FLAG}
    jne .Lmiss
    cmp dword ptr [rbx + {R_R9}], -1
    jne .Lmiss
    test rsi, rsi
    jz 2f
    cmp r8d, [rbx + {S_TIMED_OPERATION}]
    jne .Lmiss
    call .Lread_timespec
    jc .Lmiss
    rdtsc
    shl rdx, 32
    or rax, rdx
    sub r9, rax
    cmp r9, [rbx + {S_DEADLINE_MARGIN}]
    jle .Lmiss
2:  mov r9d, {MAX_STUB_WAIT_NANOS}
// The value is checked before the thread can be found too, so that only one that could have slept takes a wake.
.Lfutex_wait:
    call .Lcheck_value
    jnc 3f
    call .Lbegin_wait
    jc .Lmiss
    call .Lload_word
    jc 1f
    cmp eax, [rbx + {R_RDX}]
    jne 1f
    call .Lsleep_in_stub
1:  call .Lend_wait
    sub rax, {WOKEN}
    jz .Lanswer_after_sleep
    test r12, r12
    jz .Lcheck_value
    cmp r8d, -{ETIMEDOUT}
    jne .Lcheck_value
    mov rax, -{ETIMEDOUT}
    cmp r12, {MAX_STUB_WAIT_NANOS} + 1
    jbe .Lanswer_after_sleep
    pop rax
    mov ebp, {EVENT_CALL_AFTER_WAIT}
    jmp .Lhand_off_call
3:  ret
// Sets the result to EAGAIN if the futex has another value than the call expects, and the carry flag otherwise.
.Lcheck_value:
    call .Lload_word
    jc .Lmiss
    cmp eax, [rbx + {R_RDX}]
    je .Lmiss
    mov rax, -{EAGAIN}
    jmp .Lanswer

// Reads the timespec at rsi into r9. Sets the carry flag if it is invalid, or too far off to count in nanoseconds.
.Lread_timespec:
    movabs rax, {GUEST_TOP} - 16
    cmp rsi, rax
    ja .Lmiss
    call .Lload_timespec
    jc .Lmiss
    cmp rcx, 1000000000
    jae .Lmiss
    imul r9, rax, 1000000000
    shr rax, 32
    jnz .Lmiss
    add r9, rcx
    ret
// Lets others find the thread, and leaves the position of its slot in rbp. Sets the carry flag if that has no bit.
.Lbegin_wait:
    movabs r14, {SLOTS}
    mov rbp, rbx
    sub rbp, r14
    shr ebp, {SLOT_SHIFT}
    cmp ebp, {MAX_STUB_WAITERS}
    jae .Lmiss
    lea rax, [r9 + 1]
    cmp rax, r12
    sete [rbx + {S_FUTEX_IS_SHORT}]
    mov [rbx + {S_FUTEX_ADDRESS}], r13
    lock bts [r14 + {S_FUTEX_WAITERS}], rbp
    xor r8d, r8d
    ret
// Leaves the host's result in r8.
.Lsleep_in_stub:
    cmp byte ptr [rbx + {S_INTERRUPT}], 0
    jne 1f
    push r9
    push 0
    lea rdi, [rbx + {S_FUTEX_ADDRESS}]
    mov esi, {FUTEX_WAIT}
    mov edx, r13d
    mov r10, rsp
    mov eax, {SYS_FUTEX}
    syscall
    add rsp, 16
    mov r8d, eax
    test eax, eax
    jnz 1f
    cmp [rdi], r13                      // a wake that was meant for the wait before
    je .Lsleep_in_stub
1:  ret
// Leaves in rax what others have made of the slot's word.
.Lend_wait:
    xor eax, eax
    xchg [rbx + {S_FUTEX_ADDRESS}], rax
    lock btr [r14 + {S_FUTEX_WAITERS}], rbp
    ret

.Lfutex_wake:
    mov ebp, [rbx + {R_RDX}]
    test ebp, ebp
    jle .Lmiss
    movabs rax, {FUTEX_HASH_FACTOR}
    add r12, r13
    imul rax, r12
    shr rax, 64 - {FUTEX_HASH_BITS}
    lock or dword ptr [rsp], 0          // a waiter that is not counted yet will see the guest's last store
    cmp dword ptr [r15 + {G_FUTEX_QUEUES} + 4 * rax], 0
    jne .Lmiss
    movabs r14, {SLOTS}
    xor r12d, r12d                      // how many were woken
    xor r8d, r8d
1:  mov r9, [r14 + {S_FUTEX_WAITERS} + r8]
2:  bsf rcx, r9
    jz 3f
    btr r9, rcx
    lea edi, [rcx + 8 * r8]
    shl edi, {SLOT_SHIFT}
    lea rdi, [r14 + rdi + {S_FUTEX_ADDRESS}]
    mov rax, [rdi]
    cmp rax, r13
    jne 2b
    mov edx, {WOKEN}
    lock cmpxchg [rdi], rdx
    jne 2b
    mov esi, {FUTEX_WAKE}
    mov edx, 1
    mov eax, {SYS_FUTEX}
    syscall
    inc r12d
    cmp r12d, ebp
    jb 2b
    jmp 4f
3:  add r8d, 8
    cmp r8d, {MAX_STUB_WAITERS} / 8
    jb 1b
4:  mov eax, r12d
    jmp .Lanswer
