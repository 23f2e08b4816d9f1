// The syscalls that the stub answers by itself, with no hand-off to the Sentry.

// Serves the syscall in the slot's registers from what the Sentry left in the slot, or sets the carry flag.
.Lfast_path:
    mov rax, [rbx + {R_RAX}]
    cmp rax, {SYS_CLOSE}
    je .Lfast_path_close
    cmp rax, {SYS_FUTEX}
    je .Lfast_path_futex
    cmp rax, {SYS_NANOSLEEP}
    je .Lfast_path_nanosleep
    cmp rax, {SYS_CLOCK_NANOSLEEP}
    je .Lfast_path_clock_nanosleep
    cmp rax, {SYS_SCHED_YIELD}
    je .Lfast_path_yield
    mov ecx, [rbx + {S_DELEGATED_DESCRIPTOR}]
    sub ecx, 1
    jc 1f
    cmp ecx, [rbx + {R_RDI}]
    jne 1f
    cmp rax, {SYS_LSEEK}
    je .Lfast_path_seek
    cmp rax, {SYS_READ}
    je .Lfast_path_read
    cmp rax, {SYS_PREAD}
    je .Lfast_path_read
1:  movzx r9d, byte ptr [rbx + {S_REPLY_COUNT}]
    mov ebp, -1
    lea r12, [rbx + {S_REPLIES} - {A_SIZE}]
1:  inc ebp
    add r12, {A_SIZE}
    cmp ebp, r9d
    jae .Lmiss
    mov ecx, [r12 + {A_NUMBER}]
    cmp rcx, [rbx + {R_RAX}]
    jne 1b
    cmp bpl, [rbx + {S_CONSTANT_COUNT}]
    jb 3f
    call .Lcheck_expiry
    jc .Lmiss
    xor r13d, r13d                      // where the output goes
    mov r14d, {R_RDI} | {R_RSI} << 8 | {R_RDX} << 16 | {R_R10} << 24
    xor r8d, r8d
2:  movzx eax, r14b
    mov rsi, [rbx + rax]
    movzx eax, byte ptr [r12 + r8 + {A_PATTERNS}]
    mov r10d, [r12 + 4 * r8 + {A_VALUES}]
    call .Lmatch_argument
    jc 1b
    inc r8d
    shr r14d, 8
    jnz 2b
    test r13, r13
    jz 3f
    mov rdi, r13
    lea rsi, [rbx + {S_REPLY_OUTPUT}]
    movzx ecx, byte ptr [rbx + {S_REPLY_OUTPUT_SIZE}]
    call .Lcopy
    jc .Lmiss
3:  movsxd rax, dword ptr [r12 + {A_RESULT}]
    mov [rbx + {S_RESULT}], rax
    clc
    ret
// Sets the carry flag unless the argument in rsi matches the pattern in al, whose value is in r10.
.Lmatch_argument:
    cmp al, {PATTERN_IN_SET}
    ja .Lmatch_pointer
    je 2f
    cmp al, {PATTERN_IS}
    ja 1f
    je 3f
    test al, al
    jz .Lmatch
    mov esi, esi
3:  cmp rsi, r10
    jne .Lmiss
.Lmatch:
    clc
    ret
1:  test rsi, r10
    jnz .Lmiss
    ret
2:  dec rsi
    cmp rsi, 63
    ja .Lmiss
    bt [rbx + {S_REPLY_SET}], rsi
    cmc
    ret
.Lmatch_pointer:
    lea rcx, [rip + cloison_stub_start - {CODE_OFFSET} - 0x10000 - {MAX_TEXT}]
    lea rdx, [rsi - 0x10000]
    cmp rdx, rcx                        // a null, or not the guest's own memory
    jae .Lmiss
    cmp al, {PATTERN_OUTPUT}
    jne 1f
    mov r13, rsi
    ret
1:  mov edx, eax
    lea rdi, [rbx + {S_DATA}]
    mov ecx, {MAX_TEXT}
    cmp al, {PATTERN_EMPTY_PATH}
    jne 1f
    mov ecx, 1                          // no more, since read-ahead may follow
1:  call .Lcopy_text
    jc .Lmiss
    test al, al
    jnz .Lmiss
    cmp dl, {PATTERN_EMPTY_PATH}
    je .Lmatch
    lea rsi, [rbx + r10 + {S_DATA}]
    cmp dl, {PATTERN_ONE_OF}
    je .Lmatch_one_of
    cmp byte ptr [rbx + {S_DATA}], '/'
    jne .Lmiss
// A path of the list matches if it equals the argument, or if they first differ by the two bytes in dx.
    cmp dl, {PATTERN_ANCESTOR_OF}
    mov edx, '/'
    je 2f
    shl edx, 8
2:  cmp byte ptr [rsi], 0
    je .Lmiss
    lea rdi, [rbx + {S_DATA}]
3:  mov al, [rsi]
    mov ah, [rdi]
    inc rsi
    inc rdi
    cmp al, ah
    jne 4f
    test al, al
    jnz 3b
    ret
4:  cmp ax, dx
    je .Lmatch
5:  test al, al
    jz 2b
    lodsb
    jmp 5b
// Finds the path that ends at rdi in the list at rsi, and makes its output the reply's. Paths in one directory differ near
// their ends, so they are compared backwards.
.Lmatch_one_of:
    sub rdi, rbx
1:  movzx ecx, byte ptr [rsi]
    test ecx, ecx
    jz .Lmiss
    lea rdx, [rsi + rcx + 1]
    lea eax, [rcx + {S_DATA}]
    cmp eax, edi
    jne 3f
2:  mov al, [rsi + rcx]
    cmp al, [rbx + rcx + {S_DATA} - 1]
    jne 3f
    dec ecx
    jnz 2b
    inc byte ptr [rbx + {S_REPLY_MATCHES}]
    mov rsi, rdx
    lea rdi, [rbx + {S_REPLY_OUTPUT}]
    movzx ecx, byte ptr [rbx + {S_REPLY_OUTPUT_SIZE}]
    jmp .Lcopy
3:  movzx esi, byte ptr [rbx + {S_REPLY_OUTPUT_SIZE}]
    add rsi, rdx
    jmp 1b
// Sets the carry flag if the cached replies and the read-ahead buffer have expired.
.Lcheck_expiry:
    mov eax, [r15 + {G_GENERATION}]
    cmp eax, [rbx + {S_REPLY_GENERATION}]
    jne .Lmiss
    rdtsc
    shl rdx, 32
    or rax, rdx
    sub rax, [rbx + {S_REPLY_TIME}]
    cmp rax, {CACHED_REPLY_TICKS}
    cmc
    ret
.Lmiss:
    stc
    ret
.Lfast_path_read:
    call .Lcheck_expiry
    jc .Lmiss
    mov r12, [rbx + {S_DELEGATED_POSITION}]
    mov rsi, r12
    mov r13, -1                         // a mask for the count: read moves the position, pread does not
    cmp dword ptr [rbx + {R_RAX}], {SYS_READ}
    je 1f
    mov rsi, [rbx + {R_R10}]
    xor r13d, r13d
1:  sub rsi, [rbx + {S_READAHEAD_START}]
    movzx ecx, word ptr [rbx + {S_READAHEAD_SIZE}]
    sub rcx, rsi                        // what is left of the read-ahead buffer
    jb .Lmiss
    mov rdi, [rbx + {R_RSI}]
    mov r8, [rbx + {R_RDX}]
    test r8, r8                         // the file may be one that cannot be read
    jz .Lmiss
    movabs rax, {GUEST_TOP}
    sub rax, rdi
    jb .Lmiss
    cmp r8, rax
    ja .Lmiss
    lea rsi, [rbx + {S_DATA} + {DATA_SIZE}]
    sub rsi, rcx
    cmp r8, rcx
    jbe 2f
    cmp byte ptr [rbx + {S_READAHEAD_ENDS_FILE}], 0
    je .Lmiss
    mov r8, rcx
2:  mov rcx, r8
    call .Lcopy
    jc .Lmiss
    and r13, r8
    mov rax, r12
    lea rcx, [r12 + r13]
    jmp .Lmove_position
.Lfast_path_seek:
    mov rax, [rbx + {S_DELEGATED_POSITION}]
    mov rcx, [rbx + {R_RSI}]
    cmp dword ptr [rbx + {R_RDX}], {SEEK_CUR}
    ja .Lmiss
    jb 1f
    add rcx, rax
1:  mov r8, rcx
// Moves the file position from rax to rcx, and sets the syscall's result to r8. Sets the carry flag instead if either
// position is negative, or if the Sentry has taken the position back.
.Lmove_position:
    mov rdx, rax
    or rdx, rcx
    js .Lmiss
    lock cmpxchg [rbx + {S_DELEGATED_POSITION}], rcx
    jne .Lmiss
    mov [rbx + {S_RESULT}], r8
    ret
.Lfast_path_close:
    mov rcx, [rbx + {R_RDI}]
    cmp rcx, 63
    ja .Lmiss
    cmp byte ptr [rbx + {S_MAY_CLOSE}], 0
    je .Lmiss
    lock btr [rbx + {S_CLOSABLE}], rcx
    jnc .Lmiss
    mov dword ptr [rbx + {S_DELEGATED_DESCRIPTOR}], 0
    mov qword ptr [rbx + {S_RESULT}], 0
// Drops all cached replies but the constant ones. Keeps al, and clears the carry flag. The Sentry may zero the count
// meanwhile, hence the loop.
.Ldrop_cached_replies:
    movzx ecx, byte ptr [rbx + {S_CONSTANT_COUNT}]
    cmp cl, [rbx + {S_REPLY_COUNT}]
    jae 1f
    mov [rbx + {S_REPLY_COUNT}], cl
    jmp .Ldrop_cached_replies
1:  ret
