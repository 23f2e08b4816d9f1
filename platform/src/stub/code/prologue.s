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
