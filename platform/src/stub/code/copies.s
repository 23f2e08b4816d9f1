// Copies to and from the guest's memory.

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

// These routines access the guest's memory, and return with the carry flag set if that faults.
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
.Lload_word:
    mov eax, [r13]
    clc
    ret
.Lload_timespec:
    mov rax, [rsi]
    mov rcx, [rsi + 8]
    clc
    ret
.Lcompare_exchange:
    lock cmpxchg [rdi], edx
    clc
    ret
.Lfaulted:
    stc
    ret
