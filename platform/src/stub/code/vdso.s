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
