// An object with no code: all that matters is its soname and the shim that it depends on.
.section .note.GNU-stack, "", %progbits
