// The stub: all the code of ours that a guest process holds. It is copied to `BASE + CODE_OFFSET`.
// It never touches the guest's stack, thread-local storage or vector registers.
// Throughout, rbx is the thread's slot and r15 is the `Globals`.

.pushsection .rodata.cloison_stub, "a"
.macro label name
.globl cloison_stub_\name
.hidden cloison_stub_\name
cloison_stub_\name:
.endm
.macro globals register
    lea \register, [rip + cloison_stub_start + {GLOBALS_FROM_CODE}]
.endm
// The host CPU's number, from the segment limit that Linux keeps it in.
.macro host_cpu register
    mov \register, 0x7b
    lsl \register, \register
    and \register, {MAX_CPUS} - 1
.endm

.balign 64
label start

// ---- The vDSO. It is guest code like any other, and its syscalls trap.

.macro host_clock index, number
    globals rax
    mov rax, [rax + {G_HOST_CLOCKS} + 8 * \index]
    test rax, rax
    jz 1f
    jmp rax
1:  mov eax, \number
    syscall
    ret
.endm

label clock_gettime
    cmp edi, 7
    ja 1f
    mov eax, 0xf3                       // every clock up to BOOTTIME but the two of CPU time
    bt eax, edi
    jnc 1f
    host_clock 0, {SYS_CLOCK_GETTIME}
label gettimeofday
    host_clock 1, {SYS_GETTIMEOFDAY}
label time
    host_clock 2, {SYS_TIME}
label getcpu
    globals rax
    cmp byte ptr [rax + {G_ASKS_FOR_CPU}], 0
    je 1f
    mov eax, {SYS_GETCPU}
    syscall
    ret
1:  test rdi, rdi
    jz 1f
    host_cpu ecx
    movzx ecx, word ptr [rax + {G_CPU_NUMBERS} + 2 * rcx]
    mov [rdi], ecx
1:  xor eax, eax
    test rsi, rsi
    jz 1f
    mov [rsi], eax
1:  ret

// ---- From here on a signal is the stub's own business.
label private

// Traps on purpose, to have the host save the vector registers in a signal frame.
.Lmake_frame:
    mov eax, -1
    syscall
.Lframe_made:
    hlt

// ---- The filter lets host calls through only from here on.
label privileged

// The process's entry point. It runs the boot script, whose last step installs the filter.
label boot
    mov rsi, rsp
    lodsq
    lea rsi, [rsi + 8 * rax + 16]       // past the arguments and the empty environment
    xor r9d, r9d
1:  lodsq
    mov rcx, rax
    lodsq
    cmp ecx, {AT_SYSINFO_EHDR}
    cmove r9, rax
    jrcxz 2f
    jmp 1b
2:  mov r12, r9
    lea r13, [rip + cloison_stub_start + {SCRIPT_FROM_CODE}]
3:  mov rax, [r13]
    test rax, rax
    js 4f
    mov rdi, [r13 + 8]
    mov rsi, [r13 + 16]
    mov rdx, [r13 + 24]
    mov r10, [r13 + 32]
    mov r8, [r13 + 40]
    mov r9, [r13 + 48]
    syscall
    add r13, 56
    cmp rax, -4095
    jb 3b
    neg eax
    mov edi, eax
    mov eax, {SYS_EXIT}
    syscall
4:  inc rax
    jnz 5f
    int3                                // a script that ends in -1 hands over to the tracer
5:  movabs rbx, {SLOTS}
    mov [rbx + {S_RESULT}], r12         // where the host's vDSO is
    jmp .Lsettle

// The two things that a tracer has a stub do.
label traced_call
    syscall
    int3
label traced_exchange
    lock cmpxchg [rdi], edx
    int3

// A clone's child. It has no stack and no slot, and its first call shows the cookie in rbp.
// r12 is its slot, r13 that slot's offset in the file, and r14 and r15 its parent's other slots, if any.
.Lnewborn:
    xor edx, edx
    xor r10d, r10d
    mov r8, rbp
    xor r9d, r9d
    mov rbx, r12
    test r15, r15
    jz 1f
    mov rdi, r14
    mov rsi, r15
    mov eax, {SYS_MUNMAP}
    syscall
    test rax, rax
    jnz .Ldie
1:  mov rdi, rbx
    mov esi, {SLOT_SIZE}
    mov edx, {SLOT_PROTECTION}
    mov r10d, {SLOT_FLAGS}
    mov r9, r13
    mov eax, {SYS_MMAP}
    syscall
    cmp rax, rbx
    jne .Ldie
// Returns through a made-up frame, which sets the signal stack and unblocks signals.
.Lsettle:
    lea rsp, [rbx + {SLOT_SIZE} - 512]
    mov rdi, rsp
    xor eax, eax
    mov ecx, 64
    cld
    rep stosq
    lea rax, [rbx + {S_SIGNAL_STACK}]
    mov [rsp + {UC_STACK}], rax
    mov qword ptr [rsp + {UC_STACK} + 16], {SIGNAL_STACK_SIZE}
    lea rax, [rip + .Lmake_frame]
    mov [rsp + {UC_REGISTERS} + {R_RIP}], rax
    mov word ptr [rsp + {UC_CS}], 0x33
    mov word ptr [rsp + {UC_CS} + 6], 0x2b
// Never returns. The frame is at the stack pointer.
label sigreturn
    mov eax, {SYS_RT_SIGRETURN}
    syscall
.Ldie:
    mov eax, -1                         // the filter kills for this
    syscall
    hlt

// The handler of every host signal: edi is the signal, rsi its information and rdx the context.
label handler
    mov rbx, rsp
    and rbx, -{SLOT_SIZE}
    mov rax, [rdx + {UC_REGISTERS} + {R_RIP}]
    lea rcx, [rip + cloison_stub_private]
    sub rax, rcx
    cmp rax, offset .Lprivate_size
    jb .Lsignal_in_stub
    cmp edi, {INTERRUPT_SIGNAL}
    jne 1f
    cmp byte ptr [rbx + {S_INTERRUPT}], 0
    jne 1f
    ret                                 // late: the thread has stopped for another reason since
1:  mov r12d, edi
    mov rbp, rdx
    lea rdi, [rbx + {S_SIGNAL}]
    movsq
    movsq
    movsq
    movsq
    lea rsi, [rbp + {UC_REGISTERS}]
    mov rdi, rbx
    mov ecx, {R_SIZE}
    rep movsb
    globals r15
    mov dword ptr [rbx + {S_PREFETCHED}], 0
    cmp r12d, {SIGSYS}
    jne 2f
    call .Lprefetch
2:  mov al, {EVENT_SIGNAL}
.Lstopped_in_frame:
    lea rsi, [rbp + {UC_ERROR_CODE}]
    lea rdi, [rbx + {S_FAULT}]
    mov ecx, 40
    rep movsb
    rdfsbase rcx
    mov [rbx + {S_FS_BASE}], rcx
    rdgsbase rcx
    mov [rbx + {S_GS_BASE}], rcx
    call .Lserve
    mov rsi, rbx
    lea rdi, [rbp + {UC_REGISTERS}]
    mov ecx, {R_SIZE}
    rep movsb
    mov rax, [rbx + {S_RESULT}]
    mov [rbp + {UC_REGISTERS} + {R_RAX}], rax
    mov rax, [rbx + {S_FS_BASE}]
    wrfsbase rax
    mov rax, [rbx + {S_GS_BASE}]
    wrgsbase rax
    mov rsp, rbp
    jmp cloison_stub_sigreturn

.Lsignal_in_stub:
    add rax, rcx
    cmp edi, {INTERRUPT_SIGNAL}
    je 2f
    lea rcx, [rip + .Lframe_made]
    cmp rax, rcx
    jne 1f
    mov rbp, rdx
    globals r15
    mov al, {EVENT_FRAME}
    jmp .Lstopped_in_frame
1:  lea rcx, [rip + .Lmay_fault]
    sub rax, rcx
    cmp rax, offset .Lmay_fault_size
    jae .Ldie
    lea rax, [rip + .Lfaulted]
    mov [rdx + {UC_REGISTERS} + {R_RIP}], rax
    ret
// An interrupt can be ignored, since its flag is checked on the way out; unless that check is past.
2:  lea rcx, [rip + .Lleave]
    sub rax, rcx
    cmp rax, offset .Lleave_size
    jae 3f
    mov [rdx + {UC_REGISTERS} + {R_RIP}], rcx
3:  ret

// Where a patched site jumps, with the address after its `syscall` in rcx and the slot at the GS base.
label entry
    mov gs:[{R_RSP}], rsp
    mov gs:[{R_RBX}], rbx
    mov rbx, gs:[{S_ADDRESS}]
    lea rsp, [rbx + {SLOT_SIZE}]
    pushfq
    pop r11
    mov [rbx + {R_R8}], r8
    mov [rbx + {R_R8} + 8], r9
    mov [rbx + {R_R8} + 16], r10
    mov [rbx + {R_R8} + 24], r11
    mov [rbx + {R_R8} + 32], r12
    mov [rbx + {R_R8} + 40], r13
    mov [rbx + {R_R8} + 48], r14
    mov [rbx + {R_R8} + 56], r15
    mov [rbx + {R_RDI}], rdi
    mov [rbx + {R_RSI}], rsi
    mov [rbx + {R_RBP}], rbp
    mov [rbx + {R_RDX}], rdx
    mov [rbx + {R_RAX}], rax
    mov [rbx + {R_RCX}], rcx
    mov [rbx + {R_RIP}], rcx
    mov [rbx + {R_RFLAGS}], r11
    rdfsbase rax
    mov [rbx + {S_FS_BASE}], rax
    cld
    globals r15
    call .Lanswer
    jnc .Lleave
    mov dword ptr [rbx + {S_PREFETCHED}], 0
    call .Lprefetch
    mov al, {EVENT_CALL}
1:  call .Lserve
// This stretch can be started again from the top at any point.
.Lleave:
    mov rbx, gs:[{S_ADDRESS}]
    lea rsp, [rbx + {SLOT_SIZE}]
    cmp byte ptr [rbx + {S_INTERRUPT}], 0
    jne 2f
    mov r8, [rbx + {R_R8}]
    mov r9, [rbx + {R_R8} + 8]
    mov r10, [rbx + {R_R8} + 16]
    mov r11, [rbx + {R_R8} + 24]
    mov r12, [rbx + {R_R8} + 32]
    mov r13, [rbx + {R_R8} + 40]
    mov r14, [rbx + {R_R8} + 48]
    mov r15, [rbx + {R_R8} + 56]
    mov rdi, [rbx + {R_RDI}]
    mov rsi, [rbx + {R_RSI}]
    mov rbp, [rbx + {R_RBP}]
    mov rdx, [rbx + {R_RDX}]
    mov rcx, [rbx + {R_RCX}]
    mov rax, [rbx + {S_RESULT}]
    push [rbx + {R_RFLAGS}]
    popfq
    mov rsp, [rbx + {R_RSP}]
    mov rbx, [rbx + {R_RBX}]
    jmp rcx
.Lleave_end:
2:  cld
    globals r15
    mov al, {EVENT_NOT_RESUMED}
    jmp 1b

// Posts the event in al and obeys commands. Returns, with rbp intact, when the guest is to be resumed.
.Lserve:
    call .Ldrop_forecast
    call .Lexchange_with_sentry
    movzx eax, byte ptr [rbx + {S_KIND}]
    cmp al, {COMMAND_RESUME}
    jne 3f
.Lcopy_out:
    movzx r8d, word ptr [rbx + {S_WRITES_START}]
    movzx r9d, word ptr [rbx + {S_WRITES_END}]
1:  cmp r8d, r9d
    jae 2f
    lea rsi, [rbx + r8 + {S_DATA} + 16]
    mov rdi, [rsi - 16]
    mov rcx, [rsi - 8]
    lea r8d, [r8 + rcx + 23]
    and r8d, -8
    call .Lcopy
    jnc 1b
    mov qword ptr [rbx + {S_RESULT}], -{EFAULT}
2:  ret
3:  cmp al, {COMMAND_MAKE_FRAME}
    je .Lmake_frame
    cmp al, {COMMAND_YIELD_AND_RESUME}
    jne 4f
    mov eax, {SYS_SCHED_YIELD}
    syscall
    jmp .Lcopy_out
4:  cmp al, {COMMAND_EXCHANGE}
    jne .Lrun_orders
    mov rdi, [rbx + {S_ORDERS} + 8]
    mov eax, [rbx + {S_ORDERS} + 16]
    mov edx, [rbx + {S_ORDERS} + 24]
    call .Lcompare_exchange
    jnc .Ldone
    mov rax, -{EFAULT}
.Ldone:
    mov [rbx + {S_RESULT}], rax
    mov al, {EVENT_DONE}
    jmp .Lserve

// Stops at the first order that fails.
.Lrun_orders:
    push rbp
    xor r12d, r12d
1:  mov r13d, r12d
    shl r13d, 6
    lea r13, [rbx + r13 + {S_ORDERS}]
    mov rax, [r13]
    mov rdi, [r13 + 8]
    mov rsi, [r13 + 16]
    mov rdx, [r13 + 24]
    mov r10, [r13 + 32]
    mov r8, [r13 + 40]
    mov r9, [r13 + 48]
    host_cpu ecx
    mov [rbx + {S_CPU}], cx
    cmp eax, {SYS_CLONE}
    je 3f
    syscall
2:  cmp rax, -4095
    jae 4f
    inc r12d
    cmp r12d, [rbx + {S_ORDER_COUNT}]
    jb 1b
    cmp byte ptr [rbx + {S_KIND}], {COMMAND_RUN_ORDERS_AND_RESUME}
    jne 4f
    pop rbp
    jmp .Lcopy_out
3:  push r12
    mov r12, [rbx + {S_BIRTH}]
    mov r13, [rbx + {S_BIRTH} + 8]
    mov r14, [rbx + {S_BIRTH} + 16]
    mov r15, [rbx + {S_BIRTH} + 24]
    mov rbp, [rbx + {S_BIRTH} + 32]
    syscall
label cloned
    test rax, rax
    jz .Lnewborn
    pop r12
    globals r15
    jmp 2b
4:  mov [rbx + {S_ORDER_COUNT}], r12d
    pop rbp
    jmp .Ldone

// Gives the syscall in the slot's registers a result that the Sentry has foreseen, or sets the carry flag.
.Lanswer:
    mov rax, [rbx + {R_RAX}]
    cmp rax, {SYS_CLOSE}
    je .Lanswer_close
    mov ecx, [rbx + {S_LOAN_DESCRIPTOR}]
    sub ecx, 1
    jc 1f
    cmp ecx, [rbx + {R_RDI}]
    jne 1f
    cmp rax, {SYS_LSEEK}
    je .Lanswer_seek
    cmp rax, {SYS_READ}
    je .Lanswer_read
    cmp rax, {SYS_PREAD}
    je .Lanswer_read
1:  movzx r9d, byte ptr [rbx + {S_ANSWER_COUNT}]
    mov r8d, -1
    lea r12, [rbx + {S_ANSWERS} - {A_SIZE}]
1:  inc r8d
    add r12, {A_SIZE}
    cmp r8d, r9d
    jae .Lunforeseen
    mov ecx, [r12 + {A_NUMBER}]
    cmp rcx, rax
    jne 1b
    cmp r8b, [rbx + {S_CONSTANT_COUNT}]
    jb 5f
    call .Lcheck_forecast
    jc .Lunforeseen
    xor r13d, r13d                      // where the output goes
    mov r14d, {R_RDI} | {R_RSI} << 8 | {R_RDX} << 16 | {R_R10} << 24
    xor r8d, r8d
2:  movzx eax, r14b
    mov rsi, [rbx + rax]
    cmp byte ptr [r12 + r8 + {A_PATTERNS}], {PATTERN_IS}
    jb 4f
    ja 3f
    mov eax, [r12 + 4 * r8 + {A_VALUES}]
    cmp rax, rsi
    jne .Lunforeseen
    jmp 4f
3:  call .Lmatch_pointer_or_set
    jc .Lunforeseen
4:  inc r8d
    shr r14d, 8
    jnz 2b
    test r13, r13
    jz 5f
    mov rdi, r13
    lea rsi, [rbx + {S_ANSWER_OUTPUT}]
    movzx ecx, byte ptr [rbx + {S_ANSWER_OUTPUT_SIZE}]
    call .Lcopy
    jc .Lunforeseen
5:  movsxd rax, dword ptr [r12 + {A_RESULT}]
    mov [rbx + {S_RESULT}], rax
    clc
    ret
// The argument is in rsi, and its position in r8.
.Lmatch_pointer_or_set:
    movzx eax, byte ptr [r12 + r8 + {A_PATTERNS}]
    cmp al, {PATTERN_EMPTY_TEXT}
    ja 2f
    lea rcx, [rip + cloison_stub_start - {CODE_OFFSET} - 0x10000 - 256]
    lea rdx, [rsi - 0x10000]
    cmp rdx, rcx                        // a null, or not the guest's own memory
    jae .Lunforeseen
    cmp al, {PATTERN_OUTPUT}
    jne 1f
    mov r13, rsi
    ret
1:  lea rdi, [rbx + {S_DATA}]
    mov ecx, 1
    call .Lcopy_text
    jc .Lunforeseen
    cmp byte ptr [rdi - 1], 0
    jne .Lunforeseen
    ret
2:  dec rsi
    cmp rsi, 63
    ja .Lunforeseen
    bt [rbx + {S_ANSWER_SET}], rsi
    cmc
    ret
// Sets the carry flag if the forecast and the window have lapsed.
.Lcheck_forecast:
    mov eax, [r15 + {G_ERA}]
    cmp eax, [rbx + {S_ANSWER_ERA}]
    jne .Lunforeseen
    rdtsc
    shl rdx, 32
    or rax, rdx
    sub rax, [rbx + {S_ANSWER_TIME}]
    cmp rax, {FORECAST_LIFETIME}
    cmc
    ret
.Lunforeseen:
    stc
    ret
.Lanswer_read:
    call .Lcheck_forecast
    jc .Lunforeseen
    mov r12, [rbx + {S_LOAN_POSITION}]
    mov rsi, r12
    mov r13, -1                         // the part of the count by which the position moves
    cmp dword ptr [rbx + {R_RAX}], {SYS_READ}
    je 1f
    mov rsi, [rbx + {R_R10}]
    xor r13d, r13d
1:  sub rsi, [rbx + {S_WINDOW_START}]
    movzx ecx, word ptr [rbx + {S_WINDOW_SIZE}]
    sub rcx, rsi                        // what is left of the window
    jb .Lunforeseen
    mov rdi, [rbx + {R_RSI}]
    mov r8, [rbx + {R_RDX}]
    movabs rax, {GUEST_TOP}
    sub rax, rdi
    jb .Lunforeseen
    cmp r8, rax
    ja .Lunforeseen
    lea rsi, [rbx + {S_DATA} + {DATA_SIZE}]
    sub rsi, rcx
    cmp r8, rcx
    jbe 2f
    cmp byte ptr [rbx + {S_WINDOW_ENDS_FILE}], 0
    je .Lunforeseen
    mov r8, rcx
2:  mov rcx, r8
    call .Lcopy
    jc .Lunforeseen
    and r13, r8
    mov rax, r12
    lea rcx, [r12 + r13]
    jmp .Lmove_position
.Lanswer_seek:
    mov rax, [rbx + {S_LOAN_POSITION}]
    mov rcx, [rbx + {R_RSI}]
    cmp dword ptr [rbx + {R_RDX}], {SEEK_CUR}
    ja .Lunforeseen
    jb 1f
    add rcx, rax
1:  mov r8, rcx
// From rax to rcx, with the result in r8; unless either is negative, or the Sentry recalls the loan first.
.Lmove_position:
    mov rdx, rax
    or rdx, rcx
    js .Lunforeseen
    lock cmpxchg [rbx + {S_LOAN_POSITION}], rcx
    jne .Lunforeseen
    mov [rbx + {S_RESULT}], r8
    ret
.Lanswer_close:
    mov rcx, [rbx + {R_RDI}]
    cmp rcx, 63
    ja .Lunforeseen
    cmp byte ptr [rbx + {S_MAY_CLOSE}], 0
    je .Lunforeseen
    lock btr [rbx + {S_CLOSABLE}], rcx
    jnc .Lunforeseen
    mov dword ptr [rbx + {S_LOAN_DESCRIPTOR}], 0
    mov qword ptr [rbx + {S_RESULT}], 0
// Keeps al, and clears the carry flag. The Sentry may withdraw every answer meanwhile.
.Ldrop_forecast:
    movzx ecx, byte ptr [rbx + {S_CONSTANT_COUNT}]
    cmp cl, [rbx + {S_ANSWER_COUNT}]
    jae 1f
    mov [rbx + {S_ANSWER_COUNT}], cl
    jmp .Ldrop_forecast
1:  ret

// Copies the small arguments of the syscall in the slot's registers to the slot's data.
.Lprefetch:
    mov rax, [rbx + {R_RAX}]
    cmp rax, {SYSCALL_LIMIT}
    jae 5f
    mov r8, [r15 + {G_PREFETCH} + 8 * rax]
    lea rdi, [rbx + {S_DATA}]
    lea r9, [rbx + {S_PREFETCHED}]
1:  test r8d, r8d
    jz 5f
    movzx eax, r8b                      // the register with the address
    mov rsi, [rbx + rax]
    mov ecx, r8d
    shr ecx, 8
    movzx eax, cl                       // the register with the count
    shr ecx, 8                          // the size of an element, or 0 for a string
    mov r10, rdi
    cmp rsi, 0x10000                    // a null or a small integer, not worth a fault
    jb 4f
    jrcxz 3f
    cmp al, 0xff
    je 2f
    mov eax, [rbx + rax]
    imul rcx, rax
2:  lea rax, [rbx + {S_DATA} + {DATA_SIZE}]
    sub rax, rdi
    cmp rcx, rax
    ja 4f
    call .Lcopy
    jmp 4f
3:  mov ecx, {MAX_TEXT}
    lea rax, [rbx + {S_DATA} + {DATA_SIZE} - {MAX_TEXT}]
    cmp rdi, rax
    ja 4f
    call .Lcopy_text
4:  mov rax, rdi
    sub rax, r10
    mov [r9], ax
    add r9, 2
    shr r8, 32
    jmp 1b
5:  ret

// These three touch the guest's memory, and return with the carry flag set if that faults.
.Lmay_fault:
.Lcopy:
    rep movsb
    clc
    ret
.Lcopy_text:
    mov al, [rsi]
    mov [rdi], al
    inc rsi
    inc rdi
    dec ecx
    jz 1f
    test al, al
    jnz .Lcopy_text
1:  clc
    ret
.Lcompare_exchange:
    lock cmpxchg [rdi], edx
    clc
    ret
.Lfaulted:
    stc
    ret

// Rings the doorbell of the core in eax, and leaves its address in rdi.
.Lring:
    shl eax, 12
    movabs rdi, {DOORBELLS}
    add rdi, rax
    mov ecx, [rbx + {S_NUMBER}]
    lock bts [rdi + {D_WORDS}], rcx
    shr ecx, {SUMMARY_SHIFT}
    lock bts [rdi + {D_SUMMARY}], rcx
    ret

// Posts the event in al and waits for the reply: spinning for a while if a worker spins, else asleep.
.Lexchange_with_sentry:
    mov [rbx + {S_KIND}], al
    host_cpu r12d
    mov [rbx + {S_CPU}], r12w
    movzx r12d, byte ptr [r15 + {G_ROUTES} + r12]
    mov r13d, [r15 + {G_SPINNER}]
    lea eax, [r13 - 1]
    test r13d, r13d
    jz .Lpost_to_own_core
    cmp eax, r12d
    je .Lpost_to_own_core
    mov eax, {AWAITED}
    mov ecx, {TAKEN}
    lock cmpxchg [rbx + {S_STATE}], ecx
    je 1f
    mov dword ptr [rbx + {S_STATE}], {REQUEST}
    lea eax, [r13 - 1]
    call .Lring
1:  rdtsc
    mov r14d, eax
1:  pause
    mov ecx, [rbx + {S_STATE}]
    and ecx, {PENDING}
    jz .Lreplied
    cmp ecx, {BLOCKED}
    jne 3f
    mov eax, [r15 + {G_RUNNING_GUESTS}]
    cmp eax, [r15 + {G_ROOM}]           // another guest may want this core
    jae .Lsleep
3:  rdtsc
    sub eax, r14d
    cmp eax, [r15 + {G_PATIENCE} + 4 * rcx - 4]
    jae 2f
    cmp r13d, [r15 + {G_SPINNER}]
    je 1b
2:  cmp ecx, {REQUEST}
    jne .Lsleep
    jmp .Lcall_own_core
.Lpost_to_own_core:
    mov dword ptr [rbx + {S_STATE}], {REQUEST}
.Lcall_own_core:
    mov eax, r12d
    call .Lring
    xor eax, eax
    cmp [rdi + {D_ASLEEP}], eax
    je .Lsleep
    xchg [rdi + {D_ASLEEP}], eax
.Lwake_worker:
    mov esi, {FUTEX_WAKE}
    mov edx, 0x7fffffff
    mov eax, {SYS_FUTEX}
    syscall
// Mostly the worker has preempted us and replied by now. A yield would be cheaper than sleeping, but the
// scheduler then makes us forfeit a whole time slice.
.Lsleep:
    mov eax, [rbx + {S_STATE}]
    test eax, {PENDING}
    jz .Lreplied
    mov edx, eax
    or edx, {SLEEPING}
    lock cmpxchg [rbx + {S_STATE}], edx
    jne .Lsleep
    xor r10d, r10d
    lea rax, [rip + .Lring_again_after]
    cmp edx, {REQUEST} | {SLEEPING}     // another guest may have wiped the doorbell
    cmove r10, rax
    lea rdi, [rbx + {S_STATE}]
    mov esi, {FUTEX_WAIT}
    mov eax, {SYS_FUTEX}
    syscall
    cmp dword ptr [rbx + {S_STATE}], {REQUEST} | {SLEEPING}
    jne .Lsleep
    mov eax, r12d
    call .Lring
    jmp .Lwake_worker
.Lreplied:
    ret

.balign 8
.Lring_again_after:
    .quad 0, 50000000
label end

.set .Lprivate_size, cloison_stub_end - cloison_stub_private
.set .Lmay_fault_size, .Lfaulted - .Lmay_fault
.set .Lleave_size, .Lleave_end - .Lleave
.purgem label
.purgem globals
.purgem host_cpu
.purgem host_clock
.popsection
