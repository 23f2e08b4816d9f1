// The vDSO. It is guest code like any other, and its syscalls trap. Snapshots point into it, so it never changes.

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
    globals rax
    mov rcx, [rax + {G_HOST_CLOCKS}]
    test rcx, rcx
    jnz 2f
1:  mov eax, {SYS_CLOCK_GETTIME}        // the Sentry adds the offset
    syscall
    ret
2:  mov edx, edi
    shl edx, 4
    lea rax, [rax + rdx + {G_CLOCK_OFFSETS}]
    push rdi
    push rsi
    push rax
    push qword ptr [rax]
    push qword ptr [rax + 8]
    call qword ptr [rip + cloison_stub_start + {GLOBALS_FROM_CODE} + {G_HOST_CLOCKS}]
    pop r9
    pop r8
    pop rcx
    pop rsi
    pop rdi
    cmp r8, [rcx]                       // a restore has changed the offset if these differ
    jne cloison_stub_clock_gettime
    cmp r9, [rcx + 8]
    jne cloison_stub_clock_gettime
    test eax, eax
    jnz 4f
    mov rdi, [rsi]
    mov rdx, [rsi + 8]
    add rdi, r8
    add rdx, r9
    cmp rdx, 1000000000
    jb 3f
    sub rdx, 1000000000
    inc rdi
3:  mov [rsi], rdi
    mov [rsi + 8], rdx
4:  ret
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
