// Startup, entry from the guest, running the Sentry's commands, and resuming the guest.

// ---- From here on a signal interrupts the stub, not the guest.
label private

// Traps on purpose, to have the host save the vector registers in a signal frame.
.Lmake_frame:
    mov eax, -1
    syscall
.Lframe_made:
    hlt

// ---- The filter lets host calls through only from here on.
label privileged

// The process's entry point. It makes the host calls in the startup table; the last installs the filter.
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
    lea r13, [rip + cloison_stub_start + {STARTUP_FROM_CODE}]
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
    int3                                // a table that ends in -1 hands over to the tracer
5:  movabs rbx, {SLOTS}
    mov [rbx + {S_RESULT}], r12         // where the host's vDSO is
    jmp .Linit_signals

// For the ptrace back end: a host syscall and a compare-and-exchange, each of which then traps to the tracer.
label traced_call
    syscall
    int3
label traced_exchange
    lock cmpxchg [rdi], edx
    int3

// The child of a clone starts here. It has no stack and no slot, and its first host call passes the cookie in rbp to
// prove who it is. r12 is its slot's address and r13 that slot's offset in the slots' memfd. r14 and r15 are the address
// and length of its parent's other slots, to unmap, if any.
.Lclone_child:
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
// Returns through a synthetic signal frame, which sets the signal stack and unblocks signals.
.Linit_signals:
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
    ret                                 // a stale interrupt: the thread has stopped for another reason since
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
// An interrupt can be ignored, since .Lleave checks the slot's interrupt flag. If it hit .Lleave itself, restart that.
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
    call .Lfast_path
    jnc .Lleave
    mov ebp, {EVENT_CALL}
.Lhand_off_call:
    mov dword ptr [rbx + {S_PREFETCHED}], 0
    call .Lprefetch
    mov eax, ebp
1:  call .Lserve
// Returns to the guest from a patched site. This sequence can be restarted from the top at any point.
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

// Sends the event in al to the Sentry and runs its commands. Returns, with rbp intact, when the guest is to be resumed.
.Lserve:
    call .Ldrop_cached_replies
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
    jne .Lrun_injected_calls
    mov rdi, [rbx + {S_CALLS} + 8]
    mov eax, [rbx + {S_CALLS} + 16]
    mov edx, [rbx + {S_CALLS} + 24]
    call .Lcompare_exchange
    jnc .Ldone
    mov rax, -{EFAULT}
.Ldone:
    mov [rbx + {S_RESULT}], rax
    mov al, {EVENT_DONE}
    jmp .Lserve

// Makes the injected calls in the slot, and stops at the first that fails.
.Lrun_injected_calls:
    push rbp
    xor r12d, r12d
1:  mov r13d, r12d
    shl r13d, 6
    lea r13, [rbx + r13 + {S_CALLS}]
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
    cmp byte ptr [r13 + 56], 0
    je 5f
    lea rcx, [rip + cloison_stub_start + {LOADER_CALL_FROM_CODE}]
    call rcx
    jmp 2f
5:  syscall
2:  cmp rax, -4095
    jae 4f
    inc r12d
    cmp r12d, [rbx + {S_CALL_COUNT}]
    jb 1b
    cmp byte ptr [rbx + {S_KIND}], {COMMAND_RUN_CALLS_AND_RESUME}
    jne 4f
    pop rbp
    jmp .Lcopy_out
3:  push r12
    mov r12, [rbx + {S_PENDING_CLONE}]
    mov r13, [rbx + {S_PENDING_CLONE} + 8]
    mov r14, [rbx + {S_PENDING_CLONE} + 16]
    mov r15, [rbx + {S_PENDING_CLONE} + 24]
    mov rbp, [rbx + {S_PENDING_CLONE} + 32]
    syscall
label cloned
    test rax, rax
    jz .Lclone_child
    pop r12
    globals r15
    jmp 2b
4:  mov [rbx + {S_CALL_COUNT}], r12d
    pop rbp
    jmp .Ldone
