// The vDSO. It is guest code like any other, and its syscalls trap.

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
    mov ecx, [rax + {G_SHIFTED_CLOCKS}]
    bt ecx, edi
    jc 2f
    host_clock 0, {SYS_CLOCK_GETTIME}
2:  mov rcx, [rax + {G_HOST_CLOCKS}]
    test rcx, rcx
    jz 1b                               // the Sentry adds the offset
    mov edx, edi
    shl edx, 4
    lea rax, [rax + rdx + {G_CLOCK_OFFSETS}]
    push rax
    push rsi
    push rsi                            // aligns the stack
    call rcx
    pop rsi
    pop rsi
    pop rcx
    test eax, eax
    jnz 4f
    mov rdi, [rsi]
    mov rdx, [rsi + 8]
    add rdi, [rcx]
    add rdx, [rcx + 8]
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
