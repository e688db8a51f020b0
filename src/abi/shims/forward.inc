// Assembler macros for the files that generate.cmake writes. A forwarder leaves every argument register and the stack
// alone, so it needs no prototype and never shows in a backtrace.

#if defined(__x86_64__)

.macro jump_through table, index
    movq \table@GOTPCREL(%rip), %r11
    jmp *8*\index(%r11)
.endm

.macro jump_with_argument function, address
    leaq \address(%rip), %rdi
    jmp \function
.endm

#elif defined(__aarch64__)

.macro jump_through table, index
    adrp x16, :got:\table
    ldr x16, [x16, :got_lo12:\table]
    ldr x16, [x16, 8*\index]
    br x16
.endm

.macro jump_with_argument function, address
    adrp x0, \address
    add x0, x0, :lo12:\address
    b \function
.endm

#else
#error "anyverbs supports x86-64 and aarch64"
#endif

.macro forwarder table, index
    .text
    .balign 16
    .globl forwarder_\index
    .type forwarder_\index, %function
forwarder_\index:
    .cfi_startproc
    jump_through \table, \index
    .cfi_endproc
    .size forwarder_\index, . - forwarder_\index
.endm

.macro begin_entries table
    .section .data.rel.ro, "aw"
    .balign 8
    .globl \table
    .type \table, %object
\table:
.endm

.macro end_entries table
    .size \table, . - \table
.endm

// Hidden, so that a missing definition fails the link and cannot bind to the shim's own forwarder.
.macro core_entry name
    .hidden \name
    .quad \name
.endm

.macro unsupported_entry name, kind
    .quad 1f
    .pushsection .text
    .balign 4
1:  jump_with_argument anyverbs_unsupported_\kind, 2f
    .section .rodata
2:  .asciz "\name"
    .popsection
.endm

.section .note.GNU-stack, "", %progbits
